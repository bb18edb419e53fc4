"""TPUs: starting them, and compiling for them without one."""
