//! Lets sites that are alike, in surroundings that are alike, share one strategy, so that repeated
//! layers are solved once.

use std::hash::{DefaultHasher, Hash, Hasher};

use hashbrown::HashMap;
use meshloom_ir::Origin;
use meshloom_ir::splitmix::mix;

use super::problem::{Link, Port, Problem, Site, Use};

/// Smaller problems are solved as they are.
const WORTH_FOLDING: usize = 1500;
/// How many links far two sites' surroundings must agree.
const RADIUS: usize = 3;

/// The folded problem, and for each site of the given one, the site that stands for it.
pub(super) fn fold<'g>(problem: &Problem<'g>) -> (Problem<'g>, Vec<usize>) {
    let count = problem.sites.len();
    let colours =
        if count < WORTH_FOLDING { (0..count as u64).collect() } else { colours(problem) };

    let mut folded = Problem::default();
    let mut by_colour = HashMap::new();
    let mut classes = Vec::with_capacity(count);
    for (site, colour) in problem.sites.iter().zip(colours) {
        // The colour is a hash. Comparing the rule and pins too makes a collision harmless.
        let class = *by_colour.entry((colour, &site.rule, &site.pins)).or_insert_with(|| {
            folded.sites.push(Site { weight: 0.0, ports: Vec::new(), ..site.clone() });
            folded.sites.len() - 1
        });
        folded.sites[class].weight += site.weight;
        classes.push(class);
    }

    let mut by_ends = HashMap::new();
    for link in &problem.links {
        let end =
            |reader: &Use| (reader.site, reader.operand, reader.weight.to_bits(), reader.backward);
        let mut uses: Vec<_> =
            link.uses.iter().map(|own| Use { site: classes[own.site], ..*own }).collect();
        uses.sort_by_key(end);
        uses.dedup_by_key(|reader| end(reader));
        let site = classes[link.site];
        let key = (site, link.result, link.ty, link.held, uses.iter().map(end).collect::<Vec<_>>());
        let index = *by_ends.entry(key).or_insert_with(|| {
            let index = folded.links.len();
            folded.sites[site].ports.push((Port::Result(link.result), index));
            uses.iter().for_each(|own| {
                folded.sites[own.site].ports.push((Port::Operand(own.operand), index))
            });
            folded.links.push(Link { site, uses, count: 0.0, ..*link });
            index
        });
        folded.links[index].count += link.count;
    }
    (folded, classes)
}

/// Colour refinement: each round mixes a site's colour with those of its neighbours.
fn colours(problem: &Problem<'_>) -> Vec<u64> {
    let mut colours: Vec<_> = problem.sites.iter().map(own_colour).collect();
    for _ in 0..RADIUS {
        let mut next = colours.clone();
        // Scalars have no layout, and connect everything.
        for link in problem.links.iter().filter(|link| link.ty.rank() > 0) {
            for reader in &link.uses {
                let edge = mix(colours[link.site]
                    ^ mix(colours[reader.site].wrapping_add(reader.operand as u64)));
                next[link.site] = next[link.site].wrapping_add(edge);
                next[reader.site] = next[reader.site].wrapping_add(mix(edge));
            }
        }
        colours = next;
    }
    // An optimizer's long elementwise chains look the same for all weights of one shape, so each
    // also takes the colour of an input that it starts from.
    let mut anchors = vec![0; colours.len()];
    problem.inputs.iter().for_each(|&site| anchors[site] = colours[site]);
    for link in problem.links.iter().filter(|link| link.ty.rank() > 0) {
        for reader in &link.uses {
            if problem.sites[reader.site].node.is_some_and(|(_, node)| node.op.is_elementwise()) {
                anchors[reader.site] = anchors[reader.site].max(anchors[link.site]);
            }
        }
    }
    colours.iter().zip(anchors).map(|(colour, anchor)| colour ^ mix(anchor)).collect()
}

fn own_colour(site: &Site<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&site.rule.factors, &site.pins, site.is_output, site.weight.to_bits()).hash(&mut hasher);
    if let Some((graph, node)) = site.node {
        let Origin { source, path, phase, .. } = &node.origin;
        (&node.op, source, path.as_deref().map(Origin::pattern), phase).hash(&mut hasher);
        node.operands.iter().for_each(|&operand| graph.ty(operand).hash(&mut hasher));
    }
    hasher.finish()
}
