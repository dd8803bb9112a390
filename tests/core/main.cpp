// Test files include <catch2/catch.hpp> without this macro.
#define CATCH_CONFIG_MAIN
#include <catch2/catch.hpp>
