"""What the operating system gives: cores and memory, the cache, the linker, native code, the terminal."""
