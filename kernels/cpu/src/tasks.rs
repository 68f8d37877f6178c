//! How finely a pass over memory is split between threads.

/// How many elements of a memory-bound pass are worth a task. Anything smaller stays on the calling
/// thread.
pub const GRAIN: usize = 1 << 15;

/// Returns the most tasks that one pass is split into. Having several for each thread evens out a
/// core that is slowed down.
pub fn max_tasks() -> usize {
    match rayon::current_num_threads() {
        1 => 1,
        threads => 8 * threads,
    }
}
