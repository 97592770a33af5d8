//! Plans and runs loads. It reaches databases only through the traits of `nightload-core`.

pub mod apply;
pub mod commands;
pub mod compaction;
pub mod config;
mod masking;
pub mod migration;
pub mod pipeline;
pub mod plan;
pub mod planner;
pub mod sources;
pub mod sqlgen;
pub mod state;

#[cfg(test)]
mod test_dialect;
#[cfg(test)]
mod test_model;
