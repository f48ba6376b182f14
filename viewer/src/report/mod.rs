//! The report on a job, as text and as JSON.

mod json;
mod text;

pub use json::json;
pub use text::text;
