// Locates weights in a window: the part of one table that lies in one buffer. See `layout.rs`.

// For each sparse row, the index of its first weight and a mask with one bit for each 32nd of the
// row that holds a weight. If a row has over 32 slots, the cell of each weight follows from word
// `params.cells_offset`.
@group(0) @binding(3) var<storage, read> directory: array<vec2u>;

// A padded row has S slots for a node attribute, and S x S for an edge attribute.
const ROW_QUADS = select(QUADS, STRIDE * QUADS, (STATIC_FLAGS & ARC_ROWS) != 0u);

// The consecutive cells of the table that correspond to a quad of a padded row.
struct Cells {
    first: u32,
    count: u32,
}

fn get_cells(quad: u32) -> Cells {
    let source = quad / QUADS;
    let label = 4u * (quad % QUADS);
    let count = select(0u, min(params.label_count - label, 4u), source < params.label_count);
    return Cells(source * params.label_count + label, count);
}

fn get_stored_cell(weight: u32) -> u32 {
    let word = params.cells_offset + weight;
    return directory[word / 2u][word % 2u];
}

fn search_row(row: u32, cells: Cells) -> vec4u {
    let header = directory[row];
    let low_bit = 1u << min(cells.first >> params.mask_shift, 31u);
    let high_bit = 1u << min((cells.first + 3u) >> params.mask_shift, 31u);
    var indices = vec4u(NONE);
    if (header.y & (2u * high_bit - low_bit)) == 0u {
        return indices;
    }
    let end = directory[row + 1u].x;
    var low = header.x + countOneBits(header.y & (low_bit - 1u));
    var high = min(end, header.x + cells.first);
    while low < high {
        let middle = (low + high) / 2u;
        if get_stored_cell(middle) < cells.first {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    for (; low < end; low++) {
        let offset = get_stored_cell(low) - cells.first;
        if offset >= 4u {
            break;
        }
        indices = select(indices, vec4u(low), IOTA == vec4u(offset));
    }
    return indices;
}

// For each of `cells`, the index of its weight in the window, or NONE.
fn find_weights(attribute_id: u32, cells: Cells) -> vec4u {
    let row = attribute_id - params.first_row;
    let cell = cells.first + IOTA;
    let is_valid = (IOTA < vec4u(cells.count)) & vec4(row < params.row_count);
    if !has_flag(SPARSE_ROWS) {
        let indices = row * params.row_width + cell - params.skipped_cell_count;
        return select(vec4u(NONE), indices, is_valid & (indices < vec4u(params.window_length)));
    }
    if ROW_QUADS <= 8u {
        let header = directory[select(0u, row, is_valid.x)];
        let bits = vec4u(1u) << cell;
        let indices = header.x + countOneBits(vec4u(header.y) & (bits - 1u));
        return select(vec4u(NONE), indices, is_valid & ((vec4u(header.y) & bits) != vec4u()));
    }
    if !is_valid.x {
        return vec4u(NONE);
    }
    return select(vec4u(NONE), search_row(row, cells), is_valid);
}
