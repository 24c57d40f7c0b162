//! Fast weights. The notebooks are in `nbs/10_synapses/02_hebbian`.

pub mod latch;
#[cfg(feature = "python")]
mod python;
pub mod store;
