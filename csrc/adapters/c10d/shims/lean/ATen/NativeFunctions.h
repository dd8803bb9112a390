// Torch's version declares every kernel, and nothing that we include uses one.
#pragma once
