//! The constants and structs that the host and the kernels share. Their WGSL declarations are
//! generated from the definitions here.

use bytemuck::{Pod, Zeroable};

macro_rules! shared_constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*
        /// The name and value of every constant.
        pub(super) const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

shared_constants! {
    /// No index, or an array that is absent.
    NONE = u32::MAX;
    /// The number of invocations in most workgroups.
    WORKGROUP_SIZE = 256;
    BACKTRACK_WORKGROUP_SIZE = 64;
    /// The number of workgroups in a row of a dispatch.
    GRID_WIDTH = 1 << 12;
    /// The maximum number of history pairs in one dispatch.
    MAX_PAIRS = 12;
    /// The number of steps in a segment of a long sequence.
    SEGMENT_STEPS = 256;
    /// The number of invocations that share a token's postings in an SGD update.
    POSTING_LANES = 8;
    /// The number of leading attributes of each side whose SGD steps can be scaled.
    SCALED_ROWS = 1 << 12;

    /// The number of bits of a label in a `token_info` word.
    LABEL_BITS = 13;
    UNLABELLED = (1 << LABEL_BITS) - 1;
    SEQUENCE_START = 1 << 30;
    SEQUENCE_END = 1 << 31;

    // Dynamic flags, which are parameters of a dispatch. The header of each kernel defines the
    // effect of those that it reads. The vector and lattice kernels reuse the upper bits.
    DYNAMIC_FLAG_MASK = (1 << 16) - 1;
    OVERWRITE = 1;
    STORE = 1 << 1;
    APPLY_SCALE = 1 << 2;

    STEP = 1 << 3;
    PRECONDITIONED = 1 << 4;
    RELAXED_ORTHANT = 1 << 5;
    SUM_LOSS = 1 << 6;
    SOFT_THRESHOLD = 1 << 7;

    TRAINING = 1 << 3;
    /// Every token has one label.
    GOLD = 1 << 4;
    /// The second pass over partially labelled sequences, which allows only the given labels.
    CONSTRAINED = 1 << 5;
    CURVATURE = 1 << 6;
    PARTIAL_SUM = 1 << 7;
    HOT_ROWS = 1 << 8;
    SCALED_WEIGHTS = 1 << 9;
    APPLY_UPDATE = 1 << 10;
    PROJECT = 1 << 11;
    HAS_NEXT_SLICE = 1 << 12;
    SUM_STARTS = 1 << 13;
    SUM_ENDS = 1 << 14;
    SCALED_STEPS = 1 << 15;

    // Static flags, for which a kernel is compiled separately.
    MAXIMUM = 1 << 16;
    BASIS = 1 << 17;
    /// The model has edge attributes.
    EDGE_ATTRIBUTES = 1 << 18;
    /// The dispatch processes the rows of edge attributes.
    ARC_ROWS = 1 << 19;
    SPARSE_ROWS = 1 << 20;
    REAL_VALUES = 1 << 21;
    /// Few blocks of 4 x 4 transitions have a weight, and `tables` lists them.
    SPARSE_TRANSITIONS = 1 << 22;
}

/// Returns `flag` if `condition` holds, and otherwise 0.
pub fn select_flag(condition: bool, flag: u32) -> u32 {
    if condition { flag } else { 0 }
}

/// A field type, and the WGSL type with the same layout.
trait WgslType {
    const NAME: &str;
}

macro_rules! wgsl_types {
    ($($type:ty => $name:literal,)*) => {
        $(impl WgslType for $type { const NAME: &str = $name; })*
    };
}

wgsl_types! {
    u32 => "u32",
    f32 => "f32",
    [u32; MAX_PAIRS as usize] => "array<vec4u, MAX_PAIRS / 4u>",
    [f32; MAX_PAIRS as usize] => "array<vec4f, MAX_PAIRS / 4u>",
}

macro_rules! shared_struct {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        impl $name {
            pub(super) fn format_wgsl() -> String {
                let fields = [$(format!("{}: {}", stringify!($field), <$type>::NAME)),*];
                format!("struct {} {{ {} }}\n", stringify!($name), fields.join(", "))
            }
        }
    };
}

shared_struct! {
    /// The parameters of a pass over vectors.
    VectorParams {
        slots: [u32; MAX_PAIRS as usize],
        s_factors: [f32; MAX_PAIRS as usize],
        y_factors: [f32; MAX_PAIRS as usize],
        flags: u32,
        /// The dispatch's range of quads in the vectors' buffers.
        first_quad: u32,
        quad_count: u32,
        /// The number of elements that are not padding.
        element_count: u32,
        workgroup_count: u32,
        /// Where the partial sums are written, in quads.
        sums_offset: u32,
        pair_count: u32,
        newest_slot: u32,
        /// The factor on `x` in `axpy` and on `v` in `lbfgs_direction`.
        factor: f32,
        l1: f32,
        l2: f32,
        step: f32,
    }
}

shared_struct! {
    /// The parameters of a pass over sequences. Offsets count words, and are [`NONE`] for an
    /// absent array.
    LatticeParams {
        flags: u32,
        label_count: u32,
        token_count: u32,
        sequence_count: u32,
        /// The dispatch's jobs, tasks or chunks.
        first_item: u32,
        item_count: u32,
        /// The dispatch's range of steps, of each token's postings, or of tokens.
        begin: u32,
        end: u32,
        chunk_token_count: u32,
        /// Numbers the runs of `exp_transitions`, from 1.
        stamp: u32,
        slice_index: u32,

        /// Offsets in the plan.
        jobs_offset: u32,
        origins_offset: u32,
        /// An offset in `segment_data`, in quads.
        entries_offset: u32,

        /// Offsets in the corpus or, for `gather`, in the inverted index.
        token_info_offset: u32,
        weights_offset: u32,
        allowed_offset: u32,
        starts_offset: u32,
        ids_offset: u32,
        values_offset: u32,
        tasks_offset: u32,

        /// The number of cells in a row of the table.
        row_width: u32,
        /// The window's rows, and the range of its weights in their buffer.
        first_row: u32,
        row_count: u32,
        window_offset: u32,
        window_length: u32,
        /// The number of cells of a dense window's first row that precede the window.
        skipped_cell_count: u32,
        /// log2 of the number of cells for each bit of a sparse row's mask.
        mask_shift: u32,
        /// An offset in the window's directory.
        cells_offset: u32,
        hot_row_count: u32,

        /// The owner id of the lattice's first token; see `sgd_update.wgsl`.
        first_owner_id: u32,
        /// The product of SGD's decays since they were last applied to the weights.
        decay_scale: f32,
        /// The units of SGD's accumulators; see `scatter.wgsl`.
        coarse_scale: f32,
        fine_scale: f32,
        /// SGD's rate, divided by the value of `decay_scale` after the update.
        learning_rate: f32,
        radius: f32,
    }
}

shared_struct! {
    /// SGD's weights are `decay_scale * projection_scale * theta`, where theta is the stored vector.
    SgdState {
        /// The product of the projections since they were last applied to theta.
        projection_scale: f32,
        /// |theta|²
        squared_norm: f32,
        /// The factor that `transform` is to multiply theta by.
        pending_scale: f32,
    }
}
