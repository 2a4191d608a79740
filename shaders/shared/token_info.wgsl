// The fields of a token's `token_info` word.

fn get_label(token_info: u32) -> u32 {
    return token_info & UNLABELLED;
}

fn get_previous_label(token_info: u32) -> u32 {
    return (token_info >> LABEL_BITS) & UNLABELLED;
}
