//! The handle of the CPU backend, which holds the selected instruction set.

use super::lanes::{InstructionSet, RowShape};

/// The CPU backend for one instruction set.
#[derive(Debug, Clone, Copy)]
pub struct Cpu {
    pub(crate) instruction_set: InstructionSet,
    name: &'static str,
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Cpu {
    /// Selects the widest instruction set that this machine supports.
    pub fn new() -> Self {
        Self::detect_available().pop().expect("every target has a baseline instruction set")
    }

    /// Returns a backend for each instruction set that this machine supports, narrowest first.
    pub fn detect_available() -> Vec<Self> {
        InstructionSet::detect_available()
            .into_iter()
            .map(|(instruction_set, name)| Self { instruction_set, name })
            .collect()
    }

    /// Returns the name of the instruction set, such as `AVX2`.
    pub fn get_instruction_set_name(&self) -> &'static str {
        self.name
    }

    /// Returns the number of f32 lanes in a SIMD vector.
    pub fn get_lane_count(&self) -> usize {
        self.instruction_set.get_lane_count()
    }

    /// Returns the shape used for passes over whole weight vectors.
    pub(crate) fn get_flat_shape(&self) -> RowShape {
        RowShape::new(self.instruction_set, self.get_lane_count())
    }
}
