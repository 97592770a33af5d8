//! What every crate that starts threads needs.

/// The value of a joined thread. If that has panicked, the panic is resumed in the caller.
pub fn resume_if_panicked<T>(join_result: std::thread::Result<T>) -> T {
    join_result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
