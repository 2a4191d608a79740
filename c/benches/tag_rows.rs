//! Times `Tagger::tag` as `tag_rows.c` times `chaincrf_tag_rows`.

use std::time::Instant;

use chaincrf::decode::Tagger;
use chaincrf::model::Model;

const PASS_COUNT: usize = 100;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (model_path, texts) = arguments.split_first().ok_or("usage: tag_rows MODEL TEXT...")?;
    let tagger = Tagger::new(&Model::open(model_path)?)?;
    let sequences = Vec::from_iter(texts.iter().map(|text| Vec::from_iter(text.split(' '))));
    let (mut best_seconds, mut checksum) = (f64::INFINITY, 0);
    for _ in 0..PASS_COUNT {
        let start_time = Instant::now();
        for words in &sequences {
            let labels = tagger.tag(words.iter().map(|word| [word]))?;
            checksum += labels.iter().map(|label| label.len()).sum::<usize>();
        }
        best_seconds = best_seconds.min(start_time.elapsed().as_secs_f64());
    }
    println!("{best_seconds} {checksum}");
    Ok(())
}
