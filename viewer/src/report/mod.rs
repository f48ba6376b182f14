//! The report on a job, as text and as JSON.

mod json;
mod pool;
mod text;

pub use json::json;
pub use text::text;
