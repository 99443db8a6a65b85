//! The peers and their settings, such as `jax+scan+tcmalloc`, and how their scripts are started.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::Layout;
use super::turns::Program;
use crate::shell;

const TCMALLOC: &str = "libtcmalloc_minimal.so.4";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Peer {
    /// As the command line spells it.
    name: String,
    pub library: Library,
    /// JAX runs the layers in a `scan`, and does not unroll them.
    scan: bool,
    /// JAX uses `dot_product_attention`.
    builtin_attention: bool,
    tcmalloc: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Library {
    Jax,
    Torch,
    TorchCompile,
}

/// The kinds of work that the scripts in `xtask/peers` do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Script {
    LanguageModel,
    StackedLinear,
    /// BERT, T5, ViT or ResNet.
    Task,
    StableHlo,
}

impl Peer {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut words = text.split('+');
        let library = match words.next() {
            Some("jax") => Library::Jax,
            Some("torch") => Library::Torch,
            Some("torch-compile") => Library::TorchCompile,
            _ => return Err("a peer is `jax`, `torch` or `torch-compile`".into()),
        };
        let name = text.into();
        let mut peer =
            Self { name, library, scan: false, builtin_attention: false, tcmalloc: false };
        for word in words {
            match (word, library) {
                ("scan", Library::Jax) => peer.scan = true,
                ("builtin", Library::Jax) => peer.builtin_attention = true,
                ("tcmalloc", _) => peer.tcmalloc = true,
                _ => return Err("a peer takes `+tcmalloc`, and JAX `+scan` and `+builtin`".into()),
            }
        }
        Ok(peer)
    }

    /// Whether the peer, with all its settings, can do this work.
    pub(super) fn can_run(&self, script: Script, layout: Layout) -> bool {
        if (self.scan || self.builtin_attention) && script != Script::LanguageModel {
            return false;
        }
        match self.library {
            Library::Jax => script != Script::Task && layout != Layout::Stage,
            _ if script == Script::StableHlo => false,
            Library::Torch => true,
            Library::TorchCompile => matches!(layout, Layout::Single | Layout::Data),
        }
    }

    /// The peer's script, which still needs the flags that define the work.
    pub(super) fn program(&self, python: &Path, script: Script, layout: Layout) -> Result<Program> {
        let library = if self.library == Library::Jax { "jax" } else { "torch" };
        let job = match script {
            Script::LanguageModel => "train",
            Script::StackedLinear => "linear",
            Script::Task => "task",
            Script::StableHlo => "program",
        };
        let mut command = Command::new(python);
        command.arg(format!("xtask/peers/{library}_{job}.py"));
        if script != Script::StableHlo {
            command.args(["--layout", layout_flag(layout)]);
        }
        if self.library == Library::TorchCompile {
            command.arg("--compile");
        }
        if self.scan {
            command.args(["--layers", "scan"]);
        }
        if self.builtin_attention {
            command.args(["--attention", "builtin"]);
        }

        if self.library != Library::Jax && layout != Layout::Single {
            command.envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
        }
        // Both libraries map large buffers afresh at every step, which huge pages make cheaper.
        if std::env::var_os("GLIBC_TUNABLES").is_none() {
            command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
        }
        if self.tcmalloc {
            check_tcmalloc()?;
            // That tunable does not reach tcmalloc, so PyTorch asks for huge pages by itself.
            command.envs([("LD_PRELOAD", TCMALLOC), ("THP_MEM_ALLOC_ENABLE", "1")]);
        }
        Ok(Program { name: self.name.clone(), command })
    }
}

fn layout_flag(layout: Layout) -> &'static str {
    match layout {
        Layout::Single => "single",
        Layout::Data => "dp",
        Layout::Fsdp => "fsdp",
        Layout::Tensor => "tp",
        Layout::Stage => "pp",
    }
}

/// The loader only warns of a missing library, and the peer would then run without it.
fn check_tcmalloc() -> Result<()> {
    let mut command = Command::new("cat");
    let maps = shell::output(command.arg("/proc/self/maps").env("LD_PRELOAD", TCMALLOC))?;
    ensure!(
        maps.contains(TCMALLOC),
        "{TCMALLOC} is missing; Debian has it in libtcmalloc-minimal4"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_reach_the_script_and_wrong_ones_are_refused() {
        let peer = Peer::parse("jax+builtin+scan").unwrap();
        let program = peer.program("python".as_ref(), Script::LanguageModel, Layout::Data).unwrap();
        let expected = "xtask/peers/jax_train.py --layout dp --layers scan --attention builtin";
        assert!(program.command.get_args().eq(expected.split(' ')));
        assert!(!peer.can_run(Script::StackedLinear, Layout::Single));
        for wrong in ["", "tensorflow", "torch+scan", "jax+"] {
            assert!(Peer::parse(wrong).is_err(), "{wrong}");
        }
    }
}
