"""Calling CPU code: the C ABI, the thread pool and the workspace. `native/` is LLVM IR."""
