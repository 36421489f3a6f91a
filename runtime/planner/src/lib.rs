//! Turns a configuration and what each node has into a plan: which card and NUMA node each rank gets, and how large
//! each KV pool is.

mod agreement;
pub mod budget;
pub mod catalog;
pub mod cuda_environment;
pub mod gpu_probe;
pub mod hardware;
pub mod inventory;
mod membership;
pub mod model;
pub mod numa;
mod placement;
pub mod plan;
pub mod planned_model;
pub mod step_cost;
pub mod survey;
mod topology;
