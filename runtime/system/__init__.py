"""What the operating system gives: cores and memory, the cache folder, native code and the terminal."""
