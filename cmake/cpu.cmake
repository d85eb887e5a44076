# Compiles each *.simd.cpp once per instruction set.
