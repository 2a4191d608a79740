//! Tests of each template dialect's macros and attribute names.

use chaincrf::corpus::Dialect::{Crfpp, Native, Wapiti};
use chaincrf::corpus::{CorpusBuilder, Dialect, ReadOptions, Template};
use chaincrf::limits::{MAX_TEMPLATE_BYTES, MAX_TEMPLATE_MACROS};

use crate::{
    assert_line_error, collect_attribute_names, decode_lossy, get_error_message,
    make_template_options, read_corpus,
};

/// Returns the first node attribute that `template` generates for `words[0]`.
pub fn expand_first_attribute(template: &str, dialect: Dialect, words: &[&str]) -> Vec<u8> {
    let template = Some(Template::parse(template, dialect).unwrap());
    let mut builder = CorpusBuilder::new(&ReadOptions { template, ..ReadOptions::default() });
    builder.push_rows(words.iter().map(|word| [word]), words.iter().map(|_| "A")).unwrap();
    let corpus = builder.finish().unwrap();
    corpus.vocabulary.nodes.get(corpus.sequences.nodes.ids[0]).to_vec()
}

#[test]
fn macros_generate_expected_attribute_names() {
    let cases = [
        (Crfpp, "skipped\nu:no\nU1:%x[-1,0]/%x[8,0] # kept \r\n", "U1:_B-1/_B+6 # kept "),
        (Wapiti, "U1:%x[-4,0]/%x[-5,0]/%x[+6,0]/%x[ 7,0]# cut", "u1:_x-4/_x-#/_x+4/_x+#"),
        (Wapiti, "u:%x[@1,0]/%x[@-1,0]/%x[@0,0]/%x[@4,0]/%x[@-5,0]", "u:Été/Ab1/_x-1/_x+1/_x-2"),
        (Wapiti, "u:%x[@010,0]/%x[0x2,0]", "u:_x+#/Ab1"),
        (Wapiti, r#"*:%X[0,0]/%M[2,0,"^\u"]/%T[-1,0,"x-"]/%t[0,0,"^\u"]"#, "*:Été/a/true/false"),
        (
            Wapiti,
            r#"u:%m[2,0,"^\a*"]/%m[2,0,"^\a*\d"]/%m[2,0,"^.?.?"]/%m[2,0,"\d*$"]"#,
            "u:/Ab1/Ab/1",
        ),
        (Native, r#"  u#1:%X[0,0]/%t[0,0,"^\u\l*$"]/%x[-9,0]  # cut"#, "u#1:été/true/_B-9"),
        (Native, r#"U:%m[1,0," #\"\+]"] # cut"#, r#"U: #"+]"#),
        (
            Native,
            "U:%lower[0,0]/%prefix[0,0,1]/%Prefix[0,0,2]/%suffix[0,0,1]/%suffix[0,0,9]",
            "U:été/É/ét/é/Été",
        ),
        (Native, "U:%shape[0,0,1]/%shape[0,0,2]/%shape[1,0,9]", r#"U:Xx/Xxx/aa #"+]"#),
        (Native, "U:%shape[0,0]/%shape[2,0]/%shape[1,0]", r#"U:Xx/Xxd/a #"+]"#),
    ];
    for (dialect, template, expected) in cases {
        assert_eq!(
            decode_lossy(&expand_first_attribute(template, dialect, &["Été", "東京 #\"+]", "Ab1"])),
            expected,
            "{template}"
        );
    }
    assert_eq!(expand_first_attribute(r#"u:%m[0,0,".?$"]"#, Wapiti, &["é"]), b"u:\xa9");
}

#[test]
fn only_first_edge_line_without_macros_enables_transitions() {
    let node_corpus =
        read_corpus("a", "a A\nb B\n", &make_template_options("*\nU:%x[0,0]")).unwrap();
    assert!(node_corpus.vocabulary.has_transitions() && node_corpus.sequences.edges.is_none());
    assert_eq!(
        collect_attribute_names(&node_corpus.sequences.nodes, &node_corpus.vocabulary.nodes),
        [["*", "U:a"], ["*", "U:b"]]
    );
    let edge_corpus =
        read_corpus("a", "a A\nb B\n", &make_template_options("B\nB2\n*:%x[0,0]")).unwrap();
    assert_eq!(
        collect_attribute_names(
            &edge_corpus.sequences.edges.unwrap(),
            &edge_corpus.vocabulary.edges
        ),
        [&[][..], &["B2", "*:b"]]
    );
    assert!(!Template::parse("B:%x[0,0]", Native).unwrap().has_transitions());
}

#[test]
fn syntax_errors_report_line_number() {
    let cases = [
        (Native, "X:%x[0,0]", "does not start with"),
        (Wapiti, " u:%x[0,0]", "does not start with"),
        (Native, "U:100%", "not a macro"),
        (Crfpp, "U:%X[0,0]", "not a macro"),
        (Wapiti, "u:%lower[0,0]", "not a macro"),
        (Crfpp, "U:%x[+1,0]", "malformed"),
        (Native, "U:%x[0,0", "malformed"),
        (Native, "U:%suffix[0,0,0]", "malformed"),
        (Wapiti, r##"u:%t[0,0,"#"]"##, "malformed"),
        (Crfpp, "U:%x[9,0]", "limit of 8"),
        (Native, "U:%x[-1001,0]", "limit of 1000"),
        (Native, r#"U:%t[0,0,"a**"]"#, "nothing to repeat"),
        (Native, r#"U:%test[0,0,"(?=a)"]"#, "look-around"),
        (Native, r#"U:%test[0,0,"\w{999}{999}"]"#, "limit of 10 MiB"),
        (Native, "U:%value[0,2-1]", "malformed"),
        (Native, "U:%value[0,1]%value[0,2]", "more than one"),
        (Native, "U:%value[0,0-4294967295]", "limit"),
        (Native, r#"U:%lexicon[@1,0,"a"]"#, "does not support"),
    ];
    for (dialect, line, expected_message) in cases {
        assert_line_error(
            Template::parse(format!("# first\n{line}"), dialect),
            2,
            expected_message,
        );
    }
    assert!(get_error_message(Template::parse("# nothing", Native)).contains("no U or B line"));
}

#[test]
fn template_size_limits_are_enforced() {
    assert!(
        get_error_message(Template::parse("#".repeat(MAX_TEMPLATE_BYTES + 1), Native))
            .contains("limit")
    );
    let lines = "U\n".repeat(MAX_TEMPLATE_MACROS + 1);
    assert_line_error(Template::parse(lines, Native), MAX_TEMPLATE_MACROS as u64 + 1, "limit");
    assert_line_error(
        Template::parse(format!("U%t[0,0,\"{}\"]", "a".repeat(5000)), Native),
        1,
        "limit",
    );
    assert_eq!(Template::make_builtin(usize::MAX).get_column_count(), MAX_TEMPLATE_MACROS / 4);
}

#[test]
fn pathological_regex_terminates() {
    let template = format!("u:%t[0,0,\"{}b\"]", "a*".repeat(50));
    for dialect in [Native, Wapiti] {
        assert_eq!(expand_first_attribute(&template, dialect, &[&"a".repeat(10_000)]), b"u:false");
    }
}

#[test]
fn standard_regex_macros_test_and_extract() {
    let cases = [
        (r#"%test[0,0,"^\d+$"]%test[1,0,"^\d+$"]%test[0,0,"(?i)^É\p{Latin}{2}"]"#, "falsetruetrue"),
        (r#"%match[0,0,"(\d|-)+"]/%Match[0,0,"^[^-]+"]/%match[0,0,"z"]"#, "-42/été/"),
        (r#"%match[0,0,"(-)(?<digit>\d)"]/%match[2,0,"[\"] #"] # comment"#, "4/\" #"),
    ];
    for (macros, expected) in cases {
        let name = expand_first_attribute(&format!("U{macros}"), Native, &["Été-42", "7", "\" #"]);
        assert_eq!(decode_lossy(&name[1..]), expected);
    }
}

#[test]
fn standard_syntax_in_wapiti_regex_is_rejected_only_in_new_native_templates() {
    let format_line = |regex| format!("U%M[0,0,\"{regex}\"]");
    for regex in [r"^\d+$", "[A-Z]", "ing|ed", "(un)?do", r"\d{4}", r"\bthe", r"\p{Lu}"] {
        assert_line_error(Template::parse(format_line(regex), Native), 1, "%Match");
        assert!(Template::from_lines([format_line(regex)], Native).is_ok());
        assert!(Template::parse(format_line(regex), Wapiti).is_ok());
    }
    for regex in ["^+", "^($", ")$", "^|$", "[]", r"C\+\+", r"\[\d*]", r"\\b", "^{.*}$"] {
        assert!(Template::parse(format_line(regex), Native).is_ok(), "{regex}");
    }
}

#[test]
fn builtin_template_for_characters_has_no_affixes() {
    let has_affixes = |last_word: &str| {
        let rows = ('一'..).take(63).map(|character| format!("{character} S\n"));
        let content = String::from_iter(rows) + last_word + " S\n";
        let template =
            read_corpus("a", content, &ReadOptions::default()).unwrap().vocabulary.template;
        template.unwrap().iter_lines().any(|line| line.starts_with(b"Usuf"))
    };
    assert_eq!([has_affixes("京"), has_affixes("北京")], [false, true]);
}
