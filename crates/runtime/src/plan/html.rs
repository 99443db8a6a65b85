//! A plan as one page that needs no script and no other file.

use std::fmt::Display;

use meshloom_mesh::Mesh;
use meshloom_pipeline::{Durations, Timetable};

use super::{Plan, PlannedTensor, human_bytes};

const STYLE: &str = include_str!("report.css");
/// The most devices that the mesh's picture shows, and the most shards along a picture's side.
const MOST_DEVICES: usize = 1024;
const MOST_TILES: usize = 32;
const MOST_COLLECTIVES: usize = 40;

/// Markup. Text becomes it only through [`text`], so names from users' files stay text.
struct Html(String);

fn text(content: impl Display) -> Html {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    Html(
        entities
            .iter()
            .fold(content.to_string(), |text, (mark, entity)| text.replace(*mark, entity)),
    )
}

/// `open` is a name and then attributes, which hold nothing but numbers and this file's words.
fn tag(open: impl AsRef<str>, children: impl IntoIterator<Item = Html>) -> Html {
    let (open, inner) =
        (open.as_ref(), String::from_iter(children.into_iter().map(|child| child.0)));
    Html(format!("<{open}>{inner}</{}>", open.split(' ').next().unwrap_or_default()))
}

fn code(content: impl Display) -> Html {
    tag("code", [text(content)])
}

impl Plan {
    /// A self-contained page with the mesh, each tensor's shards, the memory by kind, the
    /// collectives by cost, and the pipeline's timeline.
    pub fn to_html(&self) -> String {
        let facts = self
            .summary()
            .into_iter()
            .flat_map(|(label, value)| [tag("dt", [text(label)]), tag("dd", [text(value)])]);
        let timetable = self.lowered.timetable.as_ref().filter(|timetable| timetable.stages() > 1);
        let comparison = self.comparison().into_iter().map(|row| row.map(text));
        let sections = [
            ("Mesh", Some(mesh(&self.lowered.mesh))),
            ("Memory of the fullest device", Some(self.memory())),
            ("Pipeline", timetable.map(timeline)),
            ("Search", table(["Candidate", "Step", "Memory", "Verdict"], comparison)),
            ("Collectives by estimated time", self.collective_table()),
            (
                "Tensors",
                Some(tag(
                    "div class=\"cards\"",
                    self.tensor_groups().iter().map(|(name, members)| card(name, members)),
                )),
            ),
        ];
        let sections = sections
            .into_iter()
            .filter_map(|(title, body)| Some(tag("section", [tag("h2", [text(title)]), body?])));
        let body = tag(
            "body",
            [tag("h1", [text("Meshloom plan")]), tag("dl", facts)].into_iter().chain(sections),
        );
        let head = "<meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\"><title>Meshloom plan</title>";
        format!(
            "<!doctype html>\n<html lang=\"en\"><head>{head}<style>\n{STYLE}</style></head>{}</html>\n",
            body.0
        )
    }

    fn memory(&self) -> Html {
        let (kinds, whole) = (self.memory_by_kind(), self.estimate.peak_bytes.max(1) as f64);
        let share = |(at, (_, bytes)): (usize, &(_, u64))| {
            tag(
                format!(
                    "span class=\"c{}\" style=\"width:{:.2}%\"",
                    at % 6,
                    100.0 * *bytes as f64 / whole
                ),
                [],
            )
        };
        let key = |(at, (name, bytes)): (usize, &(String, u64))| {
            tag(
                "li",
                [
                    tag(format!("i class=\"c{}\"", at % 6), []),
                    text(format!("{name}: {}", human_bytes(*bytes as f64))),
                ],
            )
        };
        tag(
            "div",
            [
                tag("div class=\"stack\"", kinds.iter().enumerate().map(share)),
                tag("ul class=\"key\"", kinds.iter().enumerate().map(key)),
            ],
        )
    }

    fn collective_table(&self) -> Option<Html> {
        let groups = self.collective_groups();
        let rows = groups.iter().take(MOST_COLLECTIVES).map(|own| {
            let bar = tag(
                format!(
                    "span class=\"bar c0\" style=\"width:{:.1}%\"",
                    100.0 * own.seconds / groups[0].seconds
                ),
                [],
            );
            [
                bar,
                text(&own.kind),
                text(own.axes.join(",")),
                text(own.runs),
                text(human_bytes(own.bytes)),
                code(&own.source),
                text(&own.reason),
            ]
        });
        let table =
            table(["Time", "Collective", "Axes", "Runs", "Sent", "Source", "Reason"], rows)?;
        let rest = groups.get(MOST_COLLECTIVES..).filter(|rest| !rest.is_empty());
        let note = rest.map(|rest| {
            format!(
                "{} cheaper ones send {}.",
                rest.len(),
                human_bytes(rest.iter().map(|own| own.bytes).sum())
            )
        });
        Some(tag("div", [table, tag("p", note.map(text))]))
    }
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [Html; N]>) -> Option<Html> {
    let mut rows = rows.map(|row| tag("tr", row.map(|cell| tag("td", [cell])))).peekable();
    rows.peek()?;
    Some(tag(
        "table",
        [tag("tr", header.map(|title| tag("th", [text(title)])))].into_iter().chain(rows),
    ))
}

/// One box for each group of devices along the last axis, coloured by the first.
fn mesh(mesh: &Mesh) -> Html {
    let (first, last) = (mesh.axes().next(), mesh.rank().checked_sub(1));
    let width = last.map_or(1, |index| mesh.axis(index).size());
    let group = |(at, devices): (usize, &[meshloom_mesh::Device])| {
        let colour = first.filter(|_| mesh.rank() > 2).map_or(0, |axis| axis.index(at * width) % 6);
        tag(
            "span",
            devices.iter().map(|device| tag(format!("b class=\"c{colour}\""), [text(device.id())])),
        )
    };
    let shown = &mesh.devices()[..mesh.size().min(MOST_DEVICES)];
    let mut caption = format!(
        "Devices by id. Each box runs along {}.",
        last.map_or("no axis", |index| mesh.axis_name(index))
    );
    caption.extend((mesh.rank() > 2).then(|| format!(" Colours follow {}.", mesh.axis_name(0))));
    caption.extend(
        (shown.len() < mesh.size()).then(|| format!(" The first {MOST_DEVICES} are shown.")),
    );
    tag(
        "div",
        [
            tag("div class=\"mesh\"", shown.chunks(width).enumerate().map(group)),
            tag("p", [text(caption)]),
        ],
    )
}

/// A tensor cut into its shards, with one device's marked. Leading dimensions count as rows.
fn card(name: &str, members: &[&PlannedTensor]) -> Html {
    let tensor = members[0];
    let parts: Vec<_> = tensor.placement.sharding().dims.iter().map(|axes| axes.size()).collect();
    let (&columns, leading) = parts.split_last().unwrap_or((&1, &[]));
    let (rows, height) =
        (leading.iter().product::<usize>(), if parts.len() > 1 { 64.0 } else { 14.0 });
    let (step_x, step_y) =
        (64.0 / columns.min(MOST_TILES) as f64, height / rows.min(MOST_TILES) as f64);
    let across = (1..rows.min(MOST_TILES)).map(|at| format!("M0 {:.1}h64", at as f64 * step_y));
    let lines: String = across
        .chain(
            (1..columns.min(MOST_TILES)).map(|at| format!("M{:.1} 0v{height}", at as f64 * step_x)),
        )
        .collect();
    let picture = [
        tag(format!("rect class=\"whole\" width=\"64\" height=\"{height}\""), []),
        tag(format!("rect class=\"c0\" width=\"{step_x:.1}\" height=\"{step_y:.1}\""), []),
        tag(format!("path d=\"{lines}\""), []),
    ];
    let copies = tensor.placement.mesh().size() / (rows * columns);
    let layers = if members.len() > 1 { format!("{} of ", members.len()) } else { String::new() };
    let facts = [
        code(name),
        text(format!("{layers}{} as {}", tensor.ty, tensor.placement.spec())),
        text(format!(
            "{} × {}, each held {copies}×",
            rows * columns,
            human_bytes(tensor.shard_bytes as f64)
        )),
    ];
    tag(
        "div",
        [
            tag("svg viewBox=\"0 0 64 64\"", picture),
            tag("div", facts.map(|fact| tag("div", [fact]))),
        ],
    )
}

/// With equal times for the forward pass and both halves of the backward pass.
fn timeline(timetable: &Timetable) -> Html {
    const WIDTH: f64 = 1040.0;
    const ROW: usize = 24;
    let simulation = timetable.simulate(Durations::default());
    let mut shapes = Vec::new();
    for (rank, own) in simulation.timeline.iter().enumerate() {
        shapes.push(tag(
            format!("text x=\"0\" y=\"{}\"", rank * ROW + 15),
            [text(format!("rank {rank}"))],
        ));
        for (action, span) in own {
            let [x, end] =
                [span.start, span.end].map(|time| 60.0 + WIDTH * time / simulation.makespan);
            let place = format!(
                "x=\"{x:.2}\" y=\"{}\" width=\"{:.2}\" height=\"{}\"",
                rank * ROW,
                0.92 * (end - x),
                ROW - 3
            );
            shapes.push(tag(
                format!("rect class=\"c{}\" {place}", action.kind as usize),
                [tag("title", [text(action)])],
            ));
            if end - x > 16.0 {
                shapes.push(tag(
                    format!(
                        "text class=\"on\" x=\"{:.1}\" y=\"{}\"",
                        x + 0.46 * (end - x),
                        rank * ROW + 15
                    ),
                    [text(action.microbatch)],
                ));
            }
        }
    }
    let kinds =
        ["forward", "backward", "input gradient", "weight gradient"].into_iter().enumerate();
    let used = |&(at, _): &(usize, _)| {
        timetable.actions()[0].iter().any(|action| action.kind as usize == at)
    };
    let key = kinds
        .filter(used)
        .map(|(at, name)| tag("li", [tag(format!("i class=\"c{at}\""), []), text(name)]));
    tag(
        "div",
        [
            tag(format!("svg viewBox=\"0 0 1100 {}\"", simulation.timeline.len() * ROW), shapes),
            tag("ul class=\"key\"", key),
        ],
    )
}
