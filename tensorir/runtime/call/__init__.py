"""What every kernel does when it is called: argument checks, outputs and timing."""
