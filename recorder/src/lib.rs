//! Reads traces and explains them.
