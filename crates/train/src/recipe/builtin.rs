//! The model and the text that need no download.

use meshloom_ir::splitmix::mix;

/// A Llama over bytes, small enough to learn its text in seconds.
pub(crate) const CONFIG: &str = r#"{
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 256,
    "hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "tie_word_embeddings": true, "bos_token_id": null, "eos_token_id": null
}"#;

/// The parts of a sentence, each with its choices.
const GRAMMAR: [&[&str]; 7] = [
    &["At dawn", "By noon", "After the rain", "All winter", "On market day", "Before supper"],
    &[" the weaver", " the dyer", " an apprentice", " the old spinner", " a merchant"],
    &[" threads", " mends", " folds", " measures", " unpicks", " sells", " rinses"],
    &[" two", " three", " seven", " a dozen", " forty"],
    &[" crimson", " indigo", " undyed", " silken", " coarse", " striped"],
    &[" ribbons", " shawls", " blankets", " sails", " tapestries"],
    &[" by the loom.\n", " in the yard.\n", " for the harbour master.\n", " and sings.\n"],
];

/// Four thousand sentences about a weaving shop.
pub(crate) fn text() -> String {
    let mut text = String::new();
    let mut draws = 0;
    for _sentence in 0..4000 {
        for choices in GRAMMAR {
            draws += 1;
            text += choices[mix(draws) as usize % choices.len()];
        }
    }
    text
}
