//! Files as people have them, read with the tokenizer of bytes.

use std::io::Write;

use meshloom_hub::Tokenizer;

use super::*;

const END: u32 = 299;

fn read_with(
    files: &[(&str, &[u8])],
    change: impl FnOnce(&mut Reading<'_>),
) -> Result<Corpus, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let vocabulary =
        Vocabulary { size: 300, end_of_text: Some(END), tokenizer: &|| Ok(Tokenizer::bytes()) };
    let mut reading = Reading::of(&vocabulary);
    change(&mut reading);
    Corpus::read(&[folder.path().into()], &reading).map_err(|error| error.to_string())
}

fn read(name: &str, bytes: &[u8]) -> Result<Corpus, String> {
    read_with(&[(name, bytes)], |_| ())
}

fn ids(corpus: Result<Corpus, String>) -> Vec<i32> {
    corpus.unwrap().tokens.read(0..usize::MAX).unwrap()
}

/// Ids as text, with `$` for the end token and `_` for a target that does not count.
fn spelled(ids: &[i32]) -> String {
    let letter = |&id: &i32| match id {
        -1 => '_',
        _ if id == END as i32 => '$',
        _ => char::from(id as u8),
    };
    ids.iter().map(letter).collect()
}

#[track_caller]
fn assert_refused(name: &str, bytes: &[u8], words: &[&str]) {
    let message = read(name, bytes).err().expect("it is refused");
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_container_gives_the_same_documents() {
    let lines = br#"{"text": "a, b"}
{"id": 2, "Text": "say \"c\"\nd"}"#;
    let forms: [(&str, &[u8]); 11] = [
        ("a.jsonl", lines),
        ("a.jsonl.gz", &[gzip(&lines[..20]), gzip(&lines[20..])].concat()),
        ("a.json.zst", &zstd::encode_all(&lines[..], 1).unwrap()),
        (
            "a.json",
            b"[\n {\"text\":\n\"a, b\"},\n {\"text\": null}, {\"text\": \"say \\\"c\\\"\\nd\"}]",
        ),
        ("a.csv", b"id,text\n1,\"a, b\"\n2,\"say \"\"c\"\"\nd\""),
        ("A.CSV", b"\xef\xbb\xbfId; TEXT \r\n1;a, b\r\n;\r\n\r\n2;\"say \"\"c\"\"\r\nd\"\r\n"),
        ("a.csv", b"Notes, 2026;\n;\nid;text;\n1;a, b;\nid;text;\n2;\"say \"\"c\"\"\nd\";\n"),
        ("a.csv", b"sep=;\ntext\na, b\n\"say \"\"c\"\"\nd\"\n"),
        ("a.tsv", b"text\tid\na, b\t1\n\"say \"\"c\"\"\nd\"\n"),
        ("a.csv", b"\"id\"|\"text\"\n1|a, b\n2|\"say \"\"c\"\"\nd\"\n"),
        ("a.csv.gz", &gzip(b"text\n\"a, b\"\n\"say \"\"c\"\"\nd\"")),
    ];
    for (name, bytes) in forms {
        assert_eq!(spelled(&ids(read(name, bytes))), "a, b$say \"c\"\nd$", "{name}");
    }
}

#[test]
fn a_typed_table_keeps_its_text_and_loses_its_totals() {
    assert_eq!(spelled(&ids(read("a.csv", b"id, text\n1, a\n2,  b\nTotal,\n"))), "a$ b$");
    assert_refused("a.csv", b"id, text\n1, \"a\"\n", &["line 2", "without a space"]);
}

#[test]
fn a_folder_is_its_data_files_by_name() {
    let files: [(&str, &[u8]); 4] = [
        ("b.csv", b"body\nb"),
        ("a.jsonl", br#"{"body": "a"}"#),
        ("README.md", b"no"),
        ("c.txt", b"c"),
    ];
    let corpus = read_with(&files, |reading| reading.text_field = Some("Body"));
    assert_eq!(spelled(&ids(corpus)), "a$b$c\n");
    assert_eq!(
        ids(read_with(&[("1.bin", &[1, 0]), ("2.bin", &[]), ("3.bin", &[2, 0])], |_| ())),
        [1, 2]
    );
    let mixed = read_with(&[("a.bin", &[1, 0]), ("b.txt", b"b")], |_| ());
    assert!(mixed.err().unwrap().contains("cannot be mixed"));
}

#[test]
fn faulty_records_are_refused_with_their_line() {
    assert_refused("a.csv", b"id,body\n1,a", &["`id`, `body`", "--text-field"]);
    assert_refused("a.csv", b"id,text\n1,a\n2,b, c\n", &["line 3", "3 cells", "quotes"]);
    assert_refused("a.csv", b"id,text\n1,\"a\n2,b\n", &["line 2", "never closed"]);
    assert_refused("a.csv", b"id,type\n1,text\n2,text", &["`id`, `type`", "--text-field"]);
    assert_refused("a.csv", b"text,text\na,b\n", &["two columns"]);
    assert_refused("a.csv", b"id,text\n1,caf\xe9\n", &["line 2", "not UTF-8"]);
    assert_refused("a.jsonl", b"{\"text\": \"a\"}\n{\"text\": 1}", &["line 2", "not a string"]);
    assert_refused("a.jsonl", b"{\"text\": \"a\"}\n{'text': 'b'}", &["line 2", "not JSON"]);
    assert_refused("a.json", b"[\"a\"]", &["line 1", "not JSON of records"]);
    assert_refused("a.jsonl", br#"{"messages": [{"content": "a"}]}"#, &["message 1 has no `role`"]);
    assert_refused("a.jsonl.gz", &gzip(br#"{"text": "a"}"#)[..20], &["a.jsonl.gz"]);
    assert_refused("a.parquet", b"PAR1 and no more", &["Parquet"]);
}

#[test]
fn other_kinds_of_file_are_named() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n";
    for name in ["a.txt", "a.jsonl", "a.csv", "a.parquet", "a.bin"] {
        assert_refused(name, pointer, &["Git LFS"]);
        assert_refused(name, b"PK\x03\x04\x14\0\0\0", &["ZIP archive"]);
    }
    assert_refused("a.txt.gz", &gzip(&[&[0; 257][..], b"ustar\0"].concat()), &["tar archive"]);
    assert_refused("a.txt", b"{\"text\": \"a\"}\n", &["name it .jsonl"]);
    assert_refused("a.txt", b"id\ttext\n1\ta\n", &["holds a table"]);
    assert_refused("a.txt", b"prompt;completion\na;b\n", &["holds a table"]);
    assert_refused("a.bin", "plain words ".repeat(10).as_bytes(), &["holds text"]);
}

#[test]
fn a_bin_file_is_read_in_the_type_that_it_has() {
    let expected: Vec<i32> = (260..300).collect();
    let packed = |width: usize| -> Vec<u8> {
        expected
            .iter()
            .flat_map(|&id| i64::from(id).to_le_bytes().into_iter().take(width))
            .collect()
    };
    let llm_c = |magic: i32, count: i32, width| {
        let mut file: Vec<u8> = [magic, 1, count].into_iter().flat_map(i32::to_le_bytes).collect();
        file.resize(1024, 0);
        [file, packed(width)].concat()
    };
    assert_eq!(ids(read("a.bin", &packed(2))), expected);
    assert_eq!(ids(read("a.bin", &llm_c(20_240_520, 40, 2))), expected);
    assert_eq!(ids(read("a.bin", &llm_c(20_240_801, 40, 4))), expected);
    let index = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0\x04";
    assert_eq!(ids(read_with(&[("a.bin", &packed(4)), ("a.idx", index)], |_| ())), expected);
    let marked = |reading: &mut Reading<'_>| reading.token_type = Some(TokenType::I64);
    assert_eq!(ids(read_with(&[("a.bin", &packed(8))], marked)), expected);

    assert_refused("a.bin", &packed(4), &["--token-type u32"]);
    assert_refused("a.bin", &packed(8), &["--token-type i64"]);
    assert_refused("a.bin", &llm_c(20_240_520, 41, 2), &["41 tokens", "holds 40"]);
}

/// Each row's inputs, targets and positions.
fn rows(corpus: Result<Corpus, String>, seq: usize, is_packed: bool) -> Vec<String> {
    let [rows, _] = Rows::split(corpus.unwrap(), seq, is_packed, 1, 0.0).unwrap();
    let shown = |index| {
        let Row { inputs, targets, positions } = rows.row(index).unwrap();
        assert_eq!(rows.counted(index).unwrap(), targets.iter().filter(|&&id| id >= 0).count());
        let positions: String = positions.iter().map(i32::to_string).collect();
        format!("{} {} {positions}", spelled(&inputs), spelled(&targets))
    };
    (0..rows.len()).map(shown).collect()
}

#[test]
fn only_completions_count_and_long_examples_are_cut() {
    let table = b"prompt,completion\nab,c\nd,efghijk\nlmnopqr,s\nt,u\n";
    let pairs = || read_with(&[("a.csv", table)], |reading| reading.longest_example = 6);
    assert_eq!(rows(pairs(), 5, false), ["abc _c$ 012", "defgh efghi 01234", "tu u$ 01"]);
    assert_eq!(rows(pairs(), 5, true), ["abctu _c$u$ 01201", "defgh efghi 01234"]);
}

#[test]
fn packed_documents_lose_no_target() {
    let documents = || read("a.csv", b"text\nabcde\nf\ngh");
    assert_eq!(rows(documents(), 4, false), ["abcd bcde 0123", "e$f$ $f$g 0123"]);
    assert_eq!(rows(documents(), 4, true), ["abcd bcde 0123", "efgh $$h$ 0001"]);
    let stream: Vec<u8> =
        [97u16, 98, 299, 99, 100].into_iter().flat_map(u16::to_le_bytes).collect();
    assert_eq!(rows(read("a.bin", &stream), 4, true), ["ab$c b$_d 0120"]);
}

#[test]
fn a_summary_marks_what_counts_and_escapes_control_characters() {
    let corpus = read("a.jsonl", br#"{"prompt": "a\u001b", "completion": "b\n"}"#).unwrap();
    let [rows, _] = Rows::split(corpus, 8, false, 1, 0.0).unwrap();
    let summary = DataSummary::of(&rows, 2.0, Some(&Tokenizer::bytes())).unwrap().unwrap();
    assert_eq!(summary.first_row, r"a\u{1b}⟦b\n?⟧");
    assert!(summary.to_string().contains("1 records, 5 tokens, of which 60% count"), "{summary}");
}
