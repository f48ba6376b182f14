//! The command line, the text reports and the terminal viewer.
