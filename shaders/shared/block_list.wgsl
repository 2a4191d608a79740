// Reads the list of transition blocks at the end of `tables`; see `lattice.wgsl`.

fn get_list_word(index: u32) -> u32 {
    return u32(tables[BLOCK_LIST_INDEX + index / 4u][index % 4u]);
}

// The index of the first block into `quad`. Its blocks end where those of the next quad start.
fn get_first_block(direction: u32, quad: u32) -> u32 {
    return get_list_word(direction * QUADS + quad);
}

// The source quad and the target quad of a block.
fn get_block_quads(block: u32) -> vec2u {
    let word = get_list_word(FIRST_BLOCK_WORD + block);
    return vec2u(word % QUADS, word / QUADS);
}
