// The real header only rejects compilers that nvcc does not support.
#pragma once
