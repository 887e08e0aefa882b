"""What kernels are written in: vectors, exact functions, pointers and structs."""
