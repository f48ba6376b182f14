//! Captures and interns native and Python stacks inside the traced process.
