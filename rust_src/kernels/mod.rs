//! What the mechanisms share. The notebooks are in `nbs/06_kernels`.

pub mod attention;
pub mod conv;
pub mod dropout;
pub mod grouped;
pub mod loss;
pub mod math;
pub mod matmul;
pub mod norm;
pub mod parallel;
#[cfg(feature = "python")]
mod python;
pub mod rotary;
pub mod scan;
pub mod softmax;
pub mod vector;
