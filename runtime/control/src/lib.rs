//! Operates a cluster from outside its nodes: launches it over ssh, finds it while it runs, and changes it.

pub mod amend;
pub mod change;
pub mod launcher;
pub mod running;
pub mod ssh;
