//! Tests of corpora and batches built in memory.

use chaincrf::corpus::{Batch, Corpus, CorpusBuilder, Dictionary, Encoder, ReadOptions, UNKNOWN};

use crate::{collect_names, get_error_message, make_template_options, read_corpus};

#[test]
fn pushed_rows_give_same_corpus_as_file() {
    let options = ReadOptions::default();
    let mut builder = CorpusBuilder::new(&options);
    builder.push_rows([["Zoë", "N"], ["sings", "V"]], ["B", "O"]).unwrap();
    builder.push_rows([["sings", "V"]], ["O"]).unwrap();
    assert_eq!(
        builder.finish().unwrap(),
        read_corpus("a", "Zoë N B\nsings V O\n\nsings V O", &options).unwrap()
    );
}

#[test]
fn builder_accepts_arbitrary_bytes_empty_sequences_label_sets_and_weights() {
    let mut builder = CorpusBuilder::new(&ReadOptions::default());
    builder.push_items([[("", 1.0); 0]; 0], [""; 0]).unwrap();
    builder.push_items([[(&b"a:\n\0\xff"[..], 1.0)], [(b"", 1.0)]], ["", "x y"]).unwrap();
    let push_weighted_sequence = |batch: &mut Batch| {
        batch.push_items([vec![("", 0.5)], vec![]])?;
        batch.set_label_sets([vec!["z", ""], vec![]])?;
        batch.set_weight(3.0)
    };
    builder.push_with(push_weighted_sequence).unwrap();
    let Corpus { sequences, vocabulary } = builder.finish().unwrap();
    sequences.validate(3, 2, 0).unwrap();
    assert!(vocabulary.nodes.iter().eq([&b""[..], b"a:\n\0\xff"]));
    assert_eq!(collect_names(&vocabulary.labels), ["", "x y", "z"]);
    assert_eq!(
        (&*sequences.starts, &*sequences.labels),
        (&[0, 0, 2, 4][..], &[0, 1, UNKNOWN, UNKNOWN][..])
    );
    assert_eq!(
        [sequences.get_candidate_labels(2), sequences.get_candidate_labels(3)],
        [&[0, 2][..], &[]]
    );
    assert_eq!(*sequences.weights.unwrap(), [1.0, 1.0, 3.0]);
    assert_eq!(*sequences.nodes.values.unwrap(), [1.0, 1.0, 0.5]);
}

#[test]
fn builder_errors_report_location_and_roll_back() {
    let mut builder = CorpusBuilder::new(&ReadOptions::default());
    builder.push_items([[("a", 1.0)]], ["A"]).unwrap();
    let nan_result = builder.push_items([[("b", 1.0)], [("rise", f32::NAN)]], ["B", "B"]);
    assert_eq!(
        get_error_message(nan_result),
        "sequence 1, token 1: the value of `rise` is not finite"
    );
    assert_eq!(
        get_error_message(builder.push_items([[("b", 1.0)]], ["B", "B"])),
        "sequence 1: it has 1 token but 2 labels"
    );
    assert!(builder.push_rows([["b"]], ["B"]).is_err());
    assert_eq!(
        builder.finish().unwrap(),
        read_corpus("a.items", "A\ta", &ReadOptions::default()).unwrap()
    );

    let mut builder = CorpusBuilder::new(&ReadOptions::default());
    let ragged_result = builder.push_rows([vec!["a", "b"], vec!["c"]], ["A", "A"]);
    assert_eq!(
        get_error_message(ragged_result),
        "sequence 0, token 1: found 1 column, but earlier tokens have 2"
    );
    assert_eq!(get_error_message(builder.finish()), "the corpus contains no sequences");
}

#[test]
fn encoder_drops_unknown_attributes_and_rejects_mismatched_input() {
    let item_vocabulary =
        read_corpus("a.items", "A\ta\tb\n", &ReadOptions::default()).unwrap().vocabulary;
    let mut batch = Batch::default();
    batch.push_items([[("new", 2.0), ("b", 3.0)], [("a", 4.0), ("newer", 5.0)]]).unwrap();
    let sequences = Encoder::new(&item_vocabulary).encode(&batch).unwrap().clone();
    assert_eq!(
        [0, 1].map(|token| Vec::from_iter(sequences.nodes.iter_row(token))),
        [[(1, 3.0)], [(0, 4.0)]]
    );
    assert!(sequences.labels.is_empty());

    let row_vocabulary =
        read_corpus("a.txt", "a b A\n", &make_template_options("U:%x[0,1]")).unwrap().vocabulary;
    assert!(Encoder::new(&row_vocabulary).encode(&batch).is_err());
    batch.clear();
    batch.push_rows([["a"]]).unwrap();
    let error_message = get_error_message(Encoder::new(&row_vocabulary).encode(&batch));
    assert_eq!(error_message, "sequence 0, token 0: found 1 column, but the template reads 2");
}

#[test]
fn dictionary_finds_only_inserted_strings() {
    let dictionary: Dictionary = (0..200_000).map(|index| (index / 2).to_string()).collect();
    assert_eq!(dictionary.len(), 100_000);
    for index in 0..200_000 {
        assert_eq!(
            dictionary.find(index.to_string().as_bytes()),
            (index < 100_000).then_some(index)
        );
    }
    assert_eq!(Dictionary::default().find(b""), None);
}

#[test]
fn indexed_attributes_equal_named_attributes() {
    let tokens = [(vec![3, 0, u32::MAX], [0.5, 0.0, -2.0]), (vec![0, 3, 3], [1.0, 2.0, 4.0])];
    let fill_batch = |batch: &mut Batch| {
        let mut sequence_builder = batch.begin_items()?;
        for (indices, values) in &tokens {
            sequence_builder.push_field(&[b"e", b"3"], 1.0)?;
            sequence_builder.push_indexed(b"e", indices.iter().copied(), values)?;
            sequence_builder.end_token()?;
        }
        sequence_builder.finish();
        batch.set_labels(["A", "B"])
    };
    let mut batch = Batch::default();
    fill_batch(&mut batch).unwrap();
    let mut rejected_builder = batch.begin_items().unwrap();
    let error = rejected_builder.push_indexed(b"e", 0.., &[1.0, f32::NAN]).unwrap_err();
    assert_eq!(error.to_string(), "sequence 1, token 0: the value of `e1` is not finite");
    drop(rejected_builder);

    let [mut indexed_builder, mut named_builder] =
        [(); 2].map(|()| CorpusBuilder::new(&ReadOptions::default()));
    indexed_builder.push_with(fill_batch).unwrap();
    named_builder.push_items((0..2).map(|token| batch.iter_attributes(token)), ["A", "B"]).unwrap();
    let corpus = indexed_builder.finish().unwrap();
    assert_eq!(corpus, named_builder.finish().unwrap());
    assert_eq!(collect_names(&corpus.vocabulary.nodes), ["e3", "e0", "e4294967295"]);
    assert_eq!(*Encoder::new(&corpus.vocabulary).encode(&batch).unwrap(), corpus.sequences);
}

#[test]
fn dense_attributes_come_first_in_id_order() {
    let mut builder = CorpusBuilder::new(&ReadOptions::default());
    let make_dense_attributes = || (0..20).map(|index| (format!("e{index}"), index as f32));
    let make_word_attribute = |word: &str| [(word.to_owned(), 1.0)].into_iter();
    let items: [Vec<_>; 2] = [
        make_word_attribute("a").chain(make_dense_attributes()).collect(),
        make_word_attribute("b").chain(make_dense_attributes().rev()).collect(),
    ];
    builder.push_items(items, ["A", "B"]).unwrap();
    let nodes = builder.finish().unwrap().sequences.nodes;
    for token in 0..2 {
        assert!(
            nodes
                .iter_row(token)
                .eq((0..20).map(|index| (index, index as f32)).chain([(20 + token, 1.0)]))
        );
    }
}
