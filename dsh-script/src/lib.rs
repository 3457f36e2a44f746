//! JavaScript for dsh, in an embedded engine. Users need no Node.

mod expressions;

pub use expressions::Expressions;
