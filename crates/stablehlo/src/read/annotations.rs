//! Shardy's meshes and shardings, and XLA's sharding strings.

use hashbrown::HashMap;
use meshloom_mesh::{Axes, Axis, Device, Mesh};
use meshloom_sharding::{Constraint, XlaSharding};

use super::Parsed;
use super::data::integers;
use super::syntax::Statement;
use super::tokens::{Kind, Token, find, items, walk};

/// The program's meshes. They must have one size, and the first stands for all.
#[derive(Default)]
pub(super) struct Meshes<'a> {
    pub(super) main: Option<Mesh>,
    named: HashMap<&'a str, Mesh>,
}

fn device(id: usize) -> Device {
    Device::new("stablehlo", id)
}

impl<'a> Meshes<'a> {
    /// Reads an `sdy.mesh`.
    pub(super) fn declare(&mut self, op: &Statement<'a>) -> Parsed<()> {
        let list = op
            .tokens()
            .find_map(|token| token.group(b'['))
            .ok_or_else(|| op.fault("expected axes"))?;
        let axis = |item: &[Token<'a>]| Some((item[0].name()?, item.get(2)?.word()?.parse().ok()?));
        let axes: Vec<(&str, usize)> = items(list)
            .map(axis)
            .collect::<Option<_>>()
            .ok_or_else(|| op.fault("expected `\"name\"=size`"))?;
        if axes.is_empty() {
            return Ok(());
        }
        let shape =
            meshloom_mesh::MeshShape::new(axes).map_err(|error| op.fault(error.to_string()))?;
        let given = op.sizes(&["device_ids"])?;
        let ids = if given.is_empty() { (0..shape.size()).collect() } else { given };
        let mesh = Mesh::with_shape(ids.into_iter().map(device), shape)
            .map_err(|error| op.fault(error.to_string()))?;
        if self.main.get_or_insert_with(|| mesh.clone()).size() != mesh.size() {
            return Err(op.fault("the program's meshes differ in size"));
        }
        self.named.insert(op.symbol(&["sym_name"])?, mesh);
        Ok(())
    }

    /// Without a declared mesh, finds one on which all of XLA's strings can be said.
    pub(super) fn infer(&mut self, tokens: &[Token<'a>]) -> Parsed<()> {
        let strings = walk(tokens).filter(
            |token| matches!(token.kind, Kind::Text(text) if text.starts_with("{devices=")),
        );
        let strings: Vec<_> = strings.collect();
        if let (None, Some(first)) = (&self.main, strings.first()) {
            let all: Vec<_> = strings.iter().map(|token| xla(token)).collect::<Parsed<_>>()?;
            self.main = XlaSharding::common_mesh(&all, device)
                .map_err(|error| first.fault(error.to_string()))?;
        }
        Ok(())
    }

    /// The constraints in some attributes, for tensors of the given ranks.
    pub(super) fn annotated(
        &self,
        attributes: &[Token<'a>],
        ranks: &[usize],
    ) -> Parsed<Vec<Constraint>> {
        if let Some(shardings) = find(attributes, "sdy.sharding") {
            return self.shardy(shardings, ranks);
        }
        let mut constraints: Vec<_> = ranks.iter().map(|&rank| Constraint::open(rank)).collect();
        if let (Some([text, ..]), Some(mesh), [only]) =
            (find(attributes, "mhlo.sharding"), &self.main, &mut constraints[..])
            && !text
                .name()
                .is_some_and(|text| text.starts_with("{unknown") || text.starts_with("{{"))
        {
            *only = xla(text)?
                .resolve(mesh, ranks[0])
                .map_err(|error| text.fault(error.to_string()))?;
        }
        Ok(constraints)
    }

    /// Reads each `<@mesh, [{"x"}, {?}]>` among the tokens.
    pub(super) fn shardy(&self, tokens: &[Token<'a>], ranks: &[usize]) -> Parsed<Vec<Constraint>> {
        let mut found = walk(tokens).filter_map(|token| match token.group(b'<')? {
            [name, _, dims, ..] => {
                Some((token, name.word()?.strip_prefix('@')?, dims.group(b'[')?))
            }
            _ => None,
        });
        let constraint = |&rank: &usize| {
            let Some((token, name, dims)) = found.next() else { return Ok(Constraint::open(rank)) };
            let dims =
                items(dims).map(|dim| self.dimension(name, &dim[0])).collect::<Parsed<Vec<_>>>()?;
            match dims.len() {
                0 => Ok(Constraint::open(rank)),
                len if len == rank => Ok(Constraint { dims }),
                len => {
                    Err(token.fault(format!("a sharding has {len} entries for {rank} dimensions")))
                }
            }
        };
        ranks.iter().map(constraint).collect()
    }

    /// A dimension that names axes and may take more is held to those that it names.
    fn dimension(&self, mesh: &str, dim: &Token<'a>) -> Parsed<Option<Axes>> {
        let mut axes: Vec<Axis> = Vec::new();
        for item in items(dim.inner()).filter(|item| !item[0].is("?")) {
            let missing = || dim.fault(format!("there is no mesh @{mesh}"));
            let axis = axis_of(self.named.get(mesh).ok_or_else(missing)?, item)?;
            if axes.iter().any(|earlier| earlier.overlaps(axis)) {
                return Err(dim.fault("an axis is used twice"));
            }
            axes.push(axis);
        }
        let is_open = axes.is_empty() && dim.inner().iter().any(|token| token.is("?"));
        Ok((!is_open).then(|| axes.into_iter().collect()))
    }
}

/// Reads `"x"`, or `"x":(2)4` for its sub-axis of size 4 that follows a major one of size 2.
fn axis_of(mesh: &Mesh, tokens: &[Token<'_>]) -> Parsed<Axis> {
    let name = &tokens[0];
    let axis = mesh.named_axis(name.name().unwrap_or_default());
    let axis = axis.map_err(|error| name.fault(error.to_string()))?;
    let divides = |product: i64| axis.size() as i64 % product == 0;
    match integers(&tokens[1..])?[..] {
        [] => Ok(axis),
        [before @ 1..=i64::MAX, size @ 1..=i64::MAX]
            if before.checked_mul(size).is_some_and(divides) =>
        {
            let (_, rest) = axis.split(before as usize);
            let (sub_axis, _) = rest.split(size as usize);
            Ok(sub_axis)
        }
        _ => Err(name.fault("the sub-axis does not divide its axis")),
    }
}

fn xla(token: &Token<'_>) -> Parsed<XlaSharding> {
    token
        .name()
        .unwrap_or_default()
        .parse::<XlaSharding>()
        .map_err(|error| token.fault(error.to_string()))
}
