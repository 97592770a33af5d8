//! The ways in which a load uses threads.
//!
//! Invariant: every thread has ended when its function returns, and a panic in one is resumed in the caller.

use std::sync::{Mutex, PoisonError, mpsc};

use nightload_core::threads::resume_if_panicked;
use nightload_core::{Error, Result};

/// Runs `produce` on another thread, at most one item ahead of `consume`. An error of `consume` takes precedence.
pub fn run_overlapped<T: Send>(
    produce: impl FnOnce(&mut dyn FnMut(T) -> Result<()>) -> Result<()> + Send,
    consume: impl FnOnce(mpsc::Receiver<T>) -> Result<()>,
) -> Result<()> {
    run_buffered(0, produce, consume)
}

/// Like `run_overlapped`, with room for `item_count` further items between the two threads.
pub fn run_buffered<T: Send>(
    item_count: usize,
    produce: impl FnOnce(&mut dyn FnMut(T) -> Result<()>) -> Result<()> + Send,
    consume: impl FnOnce(mpsc::Receiver<T>) -> Result<()>,
) -> Result<()> {
    let (sender, receiver) = mpsc::sync_channel(item_count);
    let mut send = move |item| sender.send(item).map_err(|_| Error::failed("the warehouse stopped taking rows"));
    std::thread::scope(|scope| {
        let producer = scope.spawn(move || produce(&mut send));
        consume(receiver).and(resume_if_panicked(producer.join()))
    })
}

/// Hands a job to another thread if that is idle, and returns whether it was.
pub type JobOffer<'a, J> = dyn Fn(J) -> bool + Sync + 'a;

/// Runs `body`, and on another thread the jobs that it hands over. An error of `body` takes precedence.
pub fn run_with_spare_thread<J: Send, T>(
    run_job: impl FnMut(J) -> Result<()> + Send,
    body: impl FnOnce(&JobOffer<'_, J>) -> Result<T>,
) -> Result<T> {
    let (sender, receiver) = mpsc::sync_channel(0);
    std::thread::scope(|scope| {
        let worker = scope.spawn(move || receiver.into_iter().try_for_each(run_job));
        let result = body(&|job| sender.try_send(job).is_ok());
        drop(sender);
        let worker_result = resume_if_panicked(worker.join());
        result.and_then(|value| worker_result.map(|()| value))
    })
}

/// Runs `jobs` in order, on one thread for each of `workers`. No job starts after the first error.
pub fn run_in_parallel<W: Send, J: Send>(
    workers: Vec<W>,
    jobs: Vec<J>,
    run_job: impl Fn(&mut W, J) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(jobs.into_iter());
    let lock_queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let run_worker = |mut worker: W| loop {
        let Some(job) = lock_queue().next() else { return Ok(()) };
        if let Err(error) = run_job(&mut worker, job) {
            *lock_queue() = Vec::new().into_iter();
            return Err(error);
        }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = workers.into_iter().map(|worker| scope.spawn(|| run_worker(worker))).collect();
        let results: Vec<_> = threads.into_iter().map(|thread| resume_if_panicked(thread.join())).collect();
        results.into_iter().collect()
    })
}
