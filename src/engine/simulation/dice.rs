//! Random choices. They all use `fastrand`'s thread-local generator, as the service's tokens and back-offs do, so one
//! seed decides the whole run.

use std::time::Duration;

pub fn one_in(chances: u32) -> bool {
    fastrand::u32(..chances) == 0
}

pub fn pick<T: Clone>(options: &[T]) -> T {
    options[fastrand::usize(..options.len())].clone()
}

/// Between `least` and `most` of the options, in a random order.
pub fn some_of(options: &[&str], least: usize, most: usize) -> Vec<String> {
    let mut all: Vec<_> = options.iter().map(|option| (*option).to_owned()).collect();
    fastrand::shuffle(&mut all);
    all.truncate(fastrand::usize(least..=most));
    all
}

pub fn millis(least: u64, most: u64) -> Duration {
    Duration::from_millis(fastrand::u64(least..=most))
}
