// Torch's version declares every operator. These are the ones that c10d's headers call, and the
// usual factories. For another, include <ATen/ops/NAME.h>.
#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
