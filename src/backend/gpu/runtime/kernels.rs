//! The kernels: their sources, which are concatenated from `shaders/`, and their pipelines.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::{Arc, Mutex, OnceLock};

use wgpu::naga;

use super::device::Device;
use super::memory::Buffer;
use super::params::{
    ARC_ROWS, BASIS, CONSTANTS, EDGE_ATTRIBUTES, LatticeParams, MAXIMUM, REAL_VALUES, SPARSE_ROWS,
    SPARSE_TRANSITIONS, SgdState, VectorParams,
};
use super::recorder::PARAMETER_WORDS;
use super::specialisation::{Geometry, get_reduction_columns, get_tile_quads};
use crate::Result;
use crate::support::sync::lock_ignoring_poison;

/// The maximum number of storage buffers that a kernel binds.
pub(super) const MAX_STORAGE_BUFFERS: u32 = 10;

macro_rules! shaders {
    ($($variant:ident: $file:literal, [$($include:literal),*], $static_flags:expr;)*) => {
        /// A file in `shaders/`.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Shader { $($variant),* }

        impl Shader {
            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn get_name(self) -> &'static str {
                match self { $(Self::$variant => $file),* }
            }

            fn get_text(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!(
                        include_str!("../../../../shaders/shared/common.wgsl"),
                        $(include_str!(concat!("../../../../shaders/shared/", $include, ".wgsl")),)*
                        include_str!(concat!("../../../../shaders/", $file, ".wgsl")),
                    )),*
                }
            }

            /// The static flags that the shader reads.
            fn get_static_flags(self) -> u32 {
                match self { $(Self::$variant => $static_flags),* }
            }
        }
    };
}

const WINDOW_FLAGS: u32 = ARC_ROWS | SPARSE_ROWS;

shaders! {
    Axpy: "axpy", [], 0;
    Dot: "dot", ["group_sum"], 0;
    Transform: "transform", [], 0;
    PeakFlops: "peak_flops", [], 0;
    LbfgsUpdate: "lbfgs_update", ["history", "group_sum"], 0;
    LbfgsDirection: "lbfgs_direction", ["history", "group_sum"], 0;
    LbfgsGather: "lbfgs_gather", [], 0;
    LbfgsScatter: "lbfgs_scatter", [], 0;
    ExpTransitions: "exp_transitions", ["lattice", "weight_scale"], 0;
    PadWeights: "pad_weights", ["lattice", "window", "weights"], WINDOW_FLAGS;
    Scores: "scores", ["lattice", "corpus", "plan", "window", "weight_scale", "weights"],
        WINDOW_FLAGS | REAL_VALUES;
    MaskLabels: "mask_labels", ["lattice", "corpus", "token_info", "plan"], 0;
    JoinSlices: "join_slices", ["lattice"], MAXIMUM;
    Recursion: "recursion", ["lattice", "plan", "reduce", "block_list"],
        MAXIMUM | BASIS | EDGE_ATTRIBUTES | SPARSE_TRANSITIONS;
    JoinSegments: "join_segments", ["lattice", "plan", "reduce"], MAXIMUM;
    ViterbiBacktrack: "viterbi_backtrack", ["lattice", "plan", "arc"], BASIS | EDGE_ATTRIBUTES;
    Marginals: "marginals", ["lattice", "corpus", "token_info", "plan", "arc"], EDGE_ATTRIBUTES;
    TransitionGradient: "transition_gradient", ["lattice", "token_info", "plan", "block_list"],
        EDGE_ATTRIBUTES | SPARSE_TRANSITIONS;
    ReduceTransitionGradient: "reduce_transition_gradient",
        ["lattice", "step_scale", "group_sum"], 0;
    Gather: "gather", ["lattice", "corpus", "window"], WINDOW_FLAGS | REAL_VALUES;
    Scatter: "scatter", ["lattice", "corpus", "plan", "window", "sgd_update"],
        WINDOW_FLAGS | REAL_VALUES;
    ApplySgdUpdate: "apply_sgd_update",
        ["lattice", "corpus", "plan", "window", "sgd_update", "step_scale", "group_sum"],
        WINDOW_FLAGS;
    FinishSgdStep: "finish_sgd_step", ["lattice", "group_sum"], 0;
}

/// A shader, with the constants that it is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub shader: Shader,
    static_flags: u32,
    /// S, the label count rounded up to a multiple of 4. It is 0 for a vector kernel.
    stride: usize,
    /// The number of jobs for each lane group of `recursion`.
    row_count: usize,
}

impl Kernel {
    /// A kernel that takes [`VectorParams`]. Only the static flags that it reads are kept.
    pub fn for_vectors(shader: Shader, flags: u32) -> Self {
        Self::for_lattice(shader, flags, 0)
    }

    /// A kernel that takes [`LatticeParams`].
    pub fn for_lattice(shader: Shader, flags: u32, stride: usize) -> Self {
        Self { shader, static_flags: flags & shader.get_static_flags(), stride, row_count: 1 }
    }

    pub fn with_row_count(self, row_count: usize) -> Self {
        Self { row_count, ..self }
    }

    fn list_constants(self) -> Vec<(&'static str, usize)> {
        let Self { shader, static_flags, stride, row_count } = self;
        let mut constants = vec![("STATIC_FLAGS", static_flags as usize), ("STRIDE", stride)];
        let list_geometry =
            |it: Geometry| [("LANES", it.lane_count), ("LANE_GROUPS", it.group_count)];
        match shader {
            Shader::Recursion => {
                constants.extend(list_geometry(Geometry::for_recursion(stride)));
                constants.push(("ROWS", row_count));
            }
            Shader::Marginals => constants.extend(list_geometry(Geometry::for_marginals(stride))),
            Shader::TransitionGradient => {
                let is_sparse = static_flags & SPARSE_TRANSITIONS != 0;
                constants.push(("TILE_QUADS", if is_sparse { 1 } else { get_tile_quads(stride) }));
            }
            Shader::ReduceTransitionGradient => {
                constants.push(("COLUMNS", get_reduction_columns(stride)));
            }
            _ => {}
        }
        constants.extend(CONSTANTS.iter().map(|&(name, value)| (name, value as usize)));
        constants
    }

    fn generate_source(self) -> String {
        let (mut source, params_type) = match self.stride {
            0 => (VectorParams::format_wgsl(), "VectorParams"),
            _ => (LatticeParams::format_wgsl(), "LatticeParams"),
        };
        source += &SgdState::format_wgsl();
        let _ = writeln!(source, "@group(0) @binding(0) var<uniform> params: {params_type};");
        for (name, value) in self.list_constants() {
            let _ = writeln!(source, "const {name} = {value}u;");
        }
        source + self.shader.get_text()
    }
}

/// A compiled kernel.
#[derive(Debug)]
struct Pipeline {
    raw: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    /// Its binding numbers, in ascending order. The first is that of the parameters.
    bindings: Vec<u32>,
}

/// The result of one compilation. A failed compilation leaves `None`.
type PipelineSlot = Arc<OnceLock<Option<Pipeline>>>;

/// The kernels that are compiled or being compiled.
#[derive(Debug, Default)]
pub(super) struct PipelineCache(Mutex<HashMap<Kernel, PipelineSlot, foldhash::fast::RandomState>>);

fn list_layout_entries(module: &naga::Module) -> Vec<wgpu::BindGroupLayoutEntry> {
    let make_entry = |(_, global): (_, &naga::GlobalVariable)| {
        let ty = match global.space {
            naga::AddressSpace::Storage { access } => wgpu::BufferBindingType::Storage {
                read_only: !access.contains(naga::StorageAccess::STORE),
            },
            _ => wgpu::BufferBindingType::Uniform,
        };
        let has_dynamic_offset = ty == wgpu::BufferBindingType::Uniform;
        Some(wgpu::BindGroupLayoutEntry {
            binding: global.binding.as_ref()?.binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset, min_binding_size: None },
            count: None,
        })
    };
    let mut entries = Vec::from_iter(module.global_variables.iter().filter_map(make_entry));
    entries.sort_by_key(|entry| entry.binding);
    entries
}

impl Device {
    fn compile(&self, kernel: Kernel) -> Result<Pipeline> {
        let (label, source) = (Some(kernel.shader.get_name()), kernel.generate_source());
        let module = naga::front::wgsl::parse_str(&source)
            .map_err(|error| self.record_error(error.emit_to_string(&source)))?;
        let entries = list_layout_entries(&module);
        let descriptor = wgpu::BindGroupLayoutDescriptor { label, entries: &entries };
        let layout = self.raw.create_bind_group_layout(&descriptor);
        let pipeline_layout = self.raw.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        });
        let source = wgpu::ShaderSource::Wgsl(source.into());
        // SAFETY: every loop in the kernels is bounded, and no divisor is zero. Each index comes
        // from sequences that were validated against the layout, from a `Table`, which validates
        // its own, or from lengths and slots that the callers check against the buffers' sizes.
        let module = unsafe {
            self.raw.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                wgpu::ShaderRuntimeChecks::unchecked(),
            )
        };
        let raw = self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        self.check_status()?;
        Ok(Pipeline { raw, layout, bindings: entries.iter().map(|entry| entry.binding).collect() })
    }

    /// Returns the kernel's cache entry, after compiling it if no thread has.
    fn ensure_compiled(&self, kernel: Kernel) -> Arc<OnceLock<Option<Pipeline>>> {
        let entry = Arc::clone(lock_ignoring_poison(&self.pipelines.0).entry(kernel).or_default());
        entry.get_or_init(|| self.compile(kernel).ok());
        entry
    }

    /// Runs `work` while those of `kernels` that are new compile, each on its own thread.
    pub fn compile_during<T>(&self, kernels: &[Kernel], work: impl FnOnce() -> T) -> T {
        // A software adapter compiles on the cores that run `work`, so this would save no time.
        let mut pipelines = lock_ignoring_poison(&self.pipelines.0);
        let new_kernels = Vec::from_iter(kernels.iter().filter(|&&kernel| {
            let is_new = !self.adapter.software && !pipelines.contains_key(&kernel);
            is_new && pipelines.insert(kernel, Arc::default()).is_none()
        }));
        drop(pipelines);
        std::thread::scope(|scope| {
            for &kernel in new_kernels {
                // If the thread or the compilation fails, the first dispatch retries or reports it.
                let compile = move || self.ensure_compiled(kernel);
                let _ = std::thread::Builder::new().spawn_scoped(scope, compile);
            }
            work()
        })
    }

    /// The pipeline of `kernel`, and its bind group over `parameters` and `buffers`.
    pub(super) fn bind(
        &self,
        kernel: Kernel,
        parameters: &wgpu::Buffer,
        buffers: &[Buffer],
    ) -> Result<(wgpu::ComputePipeline, wgpu::BindGroup)> {
        let entry = self.ensure_compiled(kernel);
        let Some(Some(pipeline)) = entry.get() else {
            return Err(self.record_error("a kernel did not compile"));
        };
        let bind_group = self.allocator.get_bind_group(kernel, buffers, || {
            let size = wgpu::BufferSize::new(4 * PARAMETER_WORDS as u64);
            let first = wgpu::BufferBinding { buffer: parameters, offset: 0, size };
            let entries = std::iter::once(wgpu::BindingResource::Buffer(first))
                .chain(buffers.iter().map(|buffer| buffer.raw.as_entire_binding()))
                .zip(&pipeline.bindings)
                .map(|(resource, &binding)| wgpu::BindGroupEntry { binding, resource });
            self.raw.create_bind_group(&wgpu::BindGroupDescriptor {
                label: Some(kernel.shader.get_name()),
                layout: &pipeline.layout,
                entries: &Vec::from_iter(entries),
            })
        });
        Ok((pipeline.raw.clone(), bind_group))
    }
}

#[cfg(test)]
mod tests {
    use naga::back::{hlsl, msl, spv};
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::*;

    /// Every shader with every combination of its static flags, at strides on both sides of each
    /// threshold in `specialisation.rs`.
    fn list_variants() -> Vec<Kernel> {
        let mut kernels = Vec::new();
        for &shader in Shader::ALL {
            let strides: &[usize] = match shader {
                _ if !shader.get_text().contains("const QUADS") => &[0],
                Shader::Recursion | Shader::Marginals => &[4, 24, 68, 1100],
                _ => &[24, 68],
            };
            let all_flags = (0..1 << 7).map(|bits| bits << 16);
            for flags in all_flags.filter(|flags| flags & !shader.get_static_flags() == 0) {
                kernels.extend(strides.iter().map(|&it| Kernel::for_lattice(shader, flags, it)));
            }
        }
        let recursion =
            |flags| Kernel::for_lattice(Shader::Recursion, flags, 460).with_row_count(8);
        kernels.extend([0, MAXIMUM, SPARSE_TRANSITIONS].map(recursion));
        kernels
    }

    fn parse(kernel: Kernel) -> naga::Module {
        let source = kernel.generate_source();
        naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{kernel:?}: {}", error.emit_to_string(&source)))
    }

    #[test]
    fn every_variant_is_core_wgsl_and_translates() {
        for kernel in list_variants() {
            let module = parse(kernel);
            let info = Validator::new(ValidationFlags::all(), Capabilities::empty())
                .validate(&module)
                .unwrap_or_else(|error| {
                    panic!("{kernel:?}: {}", error.emit_to_string(&kernel.generate_source()))
                });
            let binding_count = list_layout_entries(&module).len() as u32;
            assert!(binding_count <= 1 + MAX_STORAGE_BUFFERS, "{kernel:?}");

            let words = spv::write_vec(&module, &info, &spv::Options::default(), None).unwrap();
            assert!(!words.is_empty());
            let options = msl::Options { lang_version: (2, 1), ..Default::default() };
            let (_, metal) =
                msl::write_string(&module, &info, &options, &Default::default()).unwrap();
            assert!(metal.entry_point_names[0].is_ok(), "{kernel:?}");
            let direct = hlsl::Writer::new(String::new(), &Default::default(), &Default::default())
                .write(&module, &info, None)
                .unwrap();
            assert!(direct.entry_point_names[0].is_ok(), "{kernel:?}");
        }
    }

    /// WGSL would pad before a misaligned array, which Rust does not.
    #[test]
    fn generated_structs_have_the_sizes_of_the_rust_structs() {
        let vectors = parse(Kernel::for_vectors(Shader::Axpy, 0));
        let lattice = parse(Kernel::for_lattice(Shader::FinishSgdStep, 0, 4));
        for (module, name, size) in [
            (&vectors, "VectorParams", size_of::<VectorParams>()),
            (&lattice, "LatticeParams", size_of::<LatticeParams>()),
            (&lattice, "SgdState", size_of::<SgdState>()),
        ] {
            let (_, ty) =
                module.types.iter().find(|it| it.1.name.as_deref() == Some(name)).unwrap();
            assert_eq!(ty.inner.size(module.to_ctx()) as usize, size, "{name}");
            assert!(size <= 4 * PARAMETER_WORDS);
        }
    }
}
