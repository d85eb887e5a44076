// A program from before a struct grew. tests/api/c.txt holds the real structs to their first sizes.
#include "abi_fixture.h"
#include "core/structs.h"

struct Grown {
  size_t struct_size;
  int64_t old_field;
  int64_t new_field;
};

template <>
inline constexpr size_t dk::kOldestSize<Grown> = 16;

namespace dk::abi_test {
namespace {

// `new_field` stands for whatever follows the old program's struct in its memory.
constexpr Grown kFromAnOldProgram = {.struct_size = 16, .old_field = 7, .new_field = -1};

TEST(StructGrowth, FieldsThatAProgramLacksAreReadAsZero) {
  const Grown read = read_struct("args", &kFromAnOldProgram);
  EXPECT_EQ(read.struct_size, sizeof(Grown));
  EXPECT_EQ(read.old_field, 7);
  EXPECT_EQ(read.new_field, 0);
}

TEST(StructGrowth, FieldsThatAProgramLacksAreNotWritten) {
  Grown out = kFromAnOldProgram;
  check_struct("info", &out);
  write_struct({.old_field = 1, .new_field = 2}, &out);
  EXPECT_EQ(out.struct_size, 16);
  EXPECT_EQ(out.old_field, 1);
  EXPECT_EQ(out.new_field, -1);
}

TEST(StructGrowth, ASizeThatNoReleaseHadIsRefused) {
  const Grown shorter = {.struct_size = 8};
  EXPECT_THROW(read_struct("args", &shorter), Error);
}

}  // namespace
}  // namespace dk::abi_test
