//! Which module needs which, and the circles in that.

use std::collections::{BTreeMap, BTreeSet};

/// For each module, those that it needs, each with one item as the reason.
#[derive(Default)]
pub(crate) struct Graph(BTreeMap<String, BTreeMap<String, String>>);

fn name(module: &[String]) -> String {
    if module.is_empty() { "crate".to_owned() } else { module.join("::") }
}

impl Graph {
    pub(crate) fn add(&mut self, from: &[String], to: &[String], item: &str) {
        if from != to {
            self.0.entry(name(from)).or_default().entry(name(to)).or_insert(item.to_owned());
        }
    }

    fn reachable<'a>(&'a self, from: &'a str) -> BTreeSet<&'a str> {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![from]);
        while let Some(next) = pending.pop() {
            let needed = self.0.get(next).into_iter().flat_map(BTreeMap::keys);
            pending.extend(needed.map(String::as_str).filter(|module| seen.insert(*module)));
        }
        seen
    }

    /// For each group of modules that all reach each other, the dependencies within it.
    pub(crate) fn circles(&self) -> Vec<String> {
        let groups = self.0.keys().map(|module| {
            let mut others = self.reachable(module);
            others.retain(|other| self.reachable(other).contains(module.as_str()));
            others
        });
        let groups: BTreeSet<_> = groups.collect();
        groups.iter().filter(|group| !group.is_empty()).map(|group| self.describe(group)).collect()
    }

    fn describe(&self, group: &BTreeSet<&str>) -> String {
        let mut edges = Vec::new();
        for from in group {
            let within = self.0[*from].iter().filter(|(to, _)| group.contains(to.as_str()));
            edges.extend(within.map(|(to, item)| format!("{from} -> {to} ({item})")));
        }
        edges.join(", ")
    }
}
