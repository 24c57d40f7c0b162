//! CPU kernels of neurobench. The notebooks in `nbs/02_kernels` give the equations and the reference forms.
//!
//! The recurrences walk through time and vectorise across channels. No sum crosses from one thread's work
//! to another's, so results do not depend on the number of threads.

pub mod activation;
pub mod attention;
pub mod bank;
pub mod dropout;
pub mod fast_weights;
pub mod latch;
pub mod lateral;
pub mod loss;
mod math;
pub mod norm;
pub mod parallel;
pub mod products;
#[cfg(feature = "python")]
mod python;
#[cfg(feature = "python")]
mod python_attention;
#[cfg(feature = "python")]
mod python_routing;
#[cfg(feature = "python")]
mod python_rows;
#[cfg(feature = "python")]
mod python_synapses;
pub mod release;
pub mod rotary;
pub mod routing;
pub mod scan;
pub mod softmax;
mod synapse;
pub mod vector;
pub mod vesicles;
