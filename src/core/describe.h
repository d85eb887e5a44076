// The words that error messages use for ABI values.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "deltakern/base.h"

namespace dk {

std::string describe_dtype(dk_dtype dtype);

// "cpu" or "cuda:0".
std::string describe_device(dk_device device);

// "[2, 3]".
std::string describe_list(std::span<const int64_t> values);

std::string describe_shape(const dk_tensor& tensor);

// "'text'" or "NULL".
std::string describe_text(const char* text);

// Adds an item to a list separated by commas.
void append_item(std::string& list, const std::string& item);

}  // namespace dk
