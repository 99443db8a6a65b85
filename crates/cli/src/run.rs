//! `meshloom run`: a StableHLO program on a mesh.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use meshloom::checkpoint::{TensorFile, TensorWriter};
use meshloom::runtime::{Array, Computation, Runtime};
use meshloom::{Spec, Tensor};
use serde_json::json;

use crate::exit::{check_writable, print};
use crate::flags::{BackendFlags, MeshFlags, SearchFlags, rule};
use crate::program::{Layouts, load};

/// Run `main` of a StableHLO program
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  meshloom run model.mlir --inputs in.safetensors --outputs out.safetensors \\\n    --mesh x=2,y=2 --shard 'arg0=(x,_)' --check"
)]
pub(crate) struct Args {
    /// StableHLO text, as JAX or PyTorch/XLA prints it
    program: PathBuf,
    /// A safetensors file with the tensors `arg0`, `arg1`...
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
    /// The safetensors file to write, with the tensors `out0`, `out1`...
    #[arg(long, value_name = "FILE")]
    outputs: PathBuf,
    /// Fixes the layout of an argument or a result, as in 'arg0=(x,_)'
    #[arg(long, value_name = "NAME=SPEC", value_parser = rule)]
    shard: Vec<(String, Spec)>,
    /// Also run on one reference device, and compare every replica of every output
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    mesh: MeshFlags,
    #[command(flatten)]
    search: SearchFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    args.backend.run(|runtime| {
        let first = runtime.client().process() == 0;
        if first {
            check_writable(&args.outputs)?;
        }
        let devices = if args.search.auto { runtime.default_mesh().size() } else { 1 };
        let layouts = Layouts { mesh: &args.mesh, shard: &args.shard, search: &args.search, devices };
        let computation = load(&args.program, &layouts, |count| Ok(runtime.devices(count)?))?;
        let outputs = execute(args, runtime, computation)?;
        // A program that fails must leave the outputs of an earlier one alone.
        for array in &outputs {
            array.wait()?;
        }

        let names = (0..).map(|at| format!("out{at}"));
        let listing: Vec<_> = names.zip(&outputs).map(|(name, array)| (name, array.ty().clone())).collect();
        let mut file = first.then(|| TensorWriter::create(&args.outputs, listing.clone())).transpose()?;
        for array in &outputs {
            let data = array.to_literal()?;
            file.iter_mut().try_for_each(|file| file.write(&data))?;
        }
        file.map(TensorWriter::finish).transpose()?;

        let rows = listing.iter().zip(&outputs).map(|((name, ty), array)| (name, ty, array.placement().spec()));
        if json {
            let outputs = rows.map(|(name, ty, spec)| json!({"name": name, "type": ty.to_string(), "sharding": spec.to_string()}));
            return print(json!({"outputs": outputs.collect::<Vec<_>>(), "checked": args.check}));
        }
        let lines: String = rows.map(|(name, ty, spec)| format!("{name}: {ty} as {spec}\n")).collect();
        print(lines + if args.check { "Every replica agrees with the reference." } else { "" })
    })
}

fn execute(args: &Args, runtime: &Runtime, computation: Computation) -> Result<Vec<Array>> {
    let inputs = inputs(args, &computation)?;
    let executable = runtime.compile(computation)?;
    meshloom::train::check_memory(runtime, &executable)?;
    let arrays = inputs
        .iter()
        .zip(executable.input_placements())
        .map(|(input, placement)| meshloom::tensor::frontend::bind(input, runtime, placement));
    let mut debugging = Runtime::current_debugging();
    debugging.check |= args.check;
    Ok(runtime.with_debugging(debugging).run(&executable, arrays.collect::<Result<_, _>>()?)?)
}

/// The arguments, of which nothing is read yet.
fn inputs(args: &Args, computation: &Computation) -> Result<Vec<Tensor>> {
    let file = args.inputs.as_deref().map(TensorFile::open).transpose()?;
    let input = |(name, ty): (&String, meshloom::ir::Type)| {
        let file = file
            .as_ref()
            .with_context(|| format!("`main` takes `{name}` of {ty}, but there is no --inputs"))?;
        let given = file.ty(name)?;
        ensure!(*given == ty, "`{name}` is {given}, but `main` takes {ty}");
        Ok(file.tensor(name, ty.dtype)?)
    };
    computation
        .names
        .iter()
        .zip(computation.graph.types(computation.graph.inputs()))
        .map(input)
        .collect()
}
