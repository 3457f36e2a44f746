//! Checking rows against the catalogue, and making what is to be mounted. Nothing here touches a fiber.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::catalogue::{Entry, FileRow, Known, Wire};
use super::error::{Problem, Step};
use super::node::Node;
use super::row::{GROUP, INCLUDE, Row, SCOPE};
use super::{Catalogue, Loaded};
use crate::{BoxPlugin, Context, Error, IntoPlugin, KernelError, Service, ServiceKey};

const MAX_PROBLEMS: usize = 16;

/// A row that is to be mounted.
#[derive(Clone)]
pub(super) struct Wanted {
    pub(super) row: Arc<Row>,
    /// Its group's or include's place in the list.
    pub(super) parent: Option<usize>,
    pub(super) mount: Arc<Mount>,
}

pub(super) struct Mount {
    pub(super) plugin: BoxPlugin,
    pub(super) wires: Vec<Wire>,
    /// What it and its groups name in `inject`.
    injected: Vec<ServiceKey>,
    /// Whether other config can be given to its fiber.
    pub(super) updates: bool,
}

pub(super) struct Planner<'a> {
    pub(super) catalogue: &'a Arc<Catalogue>,
    /// Keeps its labels apart from other loaders'.
    pub(super) number: u64,
    /// What is mounted under this id, which needs no second check.
    pub(super) running: &'a dyn Fn(&str) -> Option<&'a Wanted>,
}

impl Planner<'_> {
    /// Each group comes before its rows.
    pub(super) fn plan(&self, rows: &[Arc<Row>]) -> Result<Vec<Wanted>, Vec<Problem>> {
        let (mut all, mut problems) = (Vec::<Wanted>::new(), Vec::new());
        let mut stack = Vec::from_iter(rows.iter().rev().map(|row| (row, None::<usize>, false)));
        while let Some((row, parent, off)) = stack.pop().filter(|_| problems.len() < MAX_PROBLEMS) {
            let inherited = parent.map_or(&[][..], |at| &all[at].mount.injected);
            let planned = self.entry(row).and_then(|entry| {
                let disabled = off || is_disabled(self.catalogue, row)?;
                let wanted = !disabled || !off && row.is_group();
                Ok((
                    wanted.then(|| self.mount(row, entry.as_ref(), inherited)).transpose()?,
                    disabled,
                ))
            });
            match planned {
                Ok((mount, disabled)) => {
                    let own = mount.as_ref().map(|_| all.len());
                    stack.extend(row.rows.iter().rev().map(|row| (row, own, disabled)));
                    all.extend(mount.map(|mount| Wanted { row: row.clone(), parent, mount }));
                }
                Err(problem) => problems.push(row.blame(Step::Check, problem)),
            }
        }
        if problems.is_empty() { Ok(all) } else { Err(problems) }
    }

    fn entry(&self, row: &Row) -> Result<Option<Arc<Entry>>, Problem> {
        if let Some(reader) = self.catalogue.reader_of(row.name()) {
            // Only one that is disabled has no file.
            return Ok(row.file.clone().map(|(path, text)| {
                let injected = row.injected().map(|(name, _)| name.into()).collect();
                let file =
                    FileRow { id: row.id.clone(), path, text, config: Value::Null, injected };
                Arc::new(Entry::of_file(reader.clone(), file))
            }));
        }
        let known =
            self.catalogue.plugins.keys().map(String::as_str).chain([GROUP, SCOPE, INCLUDE]);
        match self.catalogue.plugins.get(row.name()) {
            _ if row.carries_rows() => Ok(None),
            None => Err(row.name.unknown("plugin", row.name(), known)),
            entry => Ok(entry.cloned()),
        }
    }

    fn service(&self, name: &str, node: &Node) -> Result<&Known, Problem> {
        let services = &self.catalogue.services;
        services.get(name).ok_or_else(|| node.unknown("service", name, services.keys().copied()))
    }

    fn mount(
        &self,
        row: &Arc<Row>,
        entry: Option<&Arc<Entry>>,
        inherited: &[ServiceKey],
    ) -> Result<Arc<Mount>, Problem> {
        let mut injected = inherited.to_vec();
        for (name, node) in row.injected() {
            injected.push(if name == Loaded::NAME {
                ServiceKey::of::<Loaded>()
            } else {
                self.service(name, node)?.key
            });
        }
        if let Some(Wanted { row: old, mount, .. }) = (self.running)(&row.id)
            && old.is_wired_like(row)
            && old.config == row.config
            && mount.injected == injected
        {
            return Ok(mount.clone());
        }
        let has_expression = row.config.as_ref().and_then(Node::expression).is_some();
        let mut plugin = BoxPlugin::holder(row.id.as_str().into());
        if let Some(entry) = entry {
            row.config.iter().try_for_each(|config| entry.shape.check_fields(config))?;
            if has_expression && row.file.is_some() {
                // So that a broken file stops nothing.
                drop(make(entry, row, Value::Null)?);
            }
            plugin = match has_expression {
                true => self.evaluating(row, entry, &injected)?,
                false => make(entry, row, row.config())?.named(row.id.as_str()),
            };
            plugin.manifest.needs.extend(injected.iter().map(|key| (*key, false)));
        }
        let updates = entry.is_none_or(|entry| entry.fixed.is_some() && !has_expression);
        Ok(Arc::new(Mount { plugin, wires: self.wires(row)?, injected, updates }))
    }

    /// A plugin that has the row's dependencies, and at each load mounts the row's plugin with what its config is then.
    fn evaluating(
        &self,
        row: &Arc<Row>,
        entry: &Arc<Entry>,
        injected: &[ServiceKey],
    ) -> Result<BoxPlugin, Problem> {
        if let Some(node) = row.config.as_ref().and_then(Node::expression)
            && self.catalogue.evaluator.is_none()
        {
            return Err(node.problem(NO_EVALUATOR));
        }
        let needs = entry.fixed.as_ref().map(|it| it.manifest.needs.clone()).unwrap_or_default();
        let readable = Vec::from_iter(needs.iter().map(|(key, _)| key).chain(injected).copied());
        let (catalogue, own, entry) = (self.catalogue.clone(), row.clone(), entry.clone());
        let setup = |ctx: Context| async move {
            let value = |key: &ServiceKey| {
                let known = catalogue.services.get(key.name()).filter(|known| known.key == *key)?;
                Some((key.name().into(), known.value.as_ref()?(&ctx)?))
            };
            let services = readable.iter().filter_map(value).collect();
            let config = own.config.as_ref().map(|config| evaluate(&catalogue, config, &services));
            let plugin = config.transpose().and_then(|config| {
                let config = config.unwrap_or_default();
                entry.shape.check_fields(&Node::of_value(own.place(), &config))?;
                make(&entry, &own, config)
            });
            ctx.plugin(plugin.map_err(|problem| problem.why)?.named(own.name()));
            Ok(())
        };
        let mut plugin = setup.named(row.id.as_str());
        plugin.manifest.needs = needs;
        Ok(plugin)
    }

    fn wires(&self, row: &Row) -> Result<Vec<Wire>, Problem> {
        let mut wires = Vec::<Wire>::new();
        for (name, node) in row.isolate.iter().flat_map(Node::fields) {
            let isolate = self.service(name, node)?.isolate;
            let label = node.as_str().map(|label| format!("loader {}: {label}", self.number));
            if label.is_some() || node.is(true) {
                wires.push(Box::new(move |ctx| isolate(ctx, label.as_deref())));
            } else if !node.is(false) && !node.is(()) {
                return Err(node.problem("this must be `true`, or a label that is a text"));
            }
        }
        let layers = row.intercept.iter().chain(&row.inject).flat_map(Node::fields);
        for (name, node) in layers.filter(|(_, node)| !node.is(())) {
            let plain = || node.problem(format!("`{name}` has no settings to intercept"));
            wires.push(self.service(name, node)?.intercept.as_ref().ok_or_else(plain)?(node)?);
        }
        Ok(wires)
    }
}

const NO_EVALUATOR: &str = "`!!js` needs an evaluator, and the catalogue has none";

fn evaluate(
    catalogue: &Catalogue,
    node: &Node,
    services: &Map<String, Value>,
) -> Result<Value, Problem> {
    node.to_value(&|node, source| {
        let evaluator = catalogue.evaluator.as_ref().ok_or_else(|| node.problem(NO_EVALUATOR))?;
        let value = Error::catch(|| evaluator.evaluate(source, services));
        value.map_err(|error| node.problem(format!("`{source:.100}` failed: {error}")))
    })
}

fn make(entry: &Entry, row: &Row, config: Value) -> Result<BoxPlugin, Problem> {
    Error::catch(|| (entry.make)(config)).map_err(|error| {
        let node = row.config.as_ref().unwrap_or(&row.name);
        match error.downcast_ref() {
            Some(KernelError::InvalidConfig(bad)) if let Some((path, _)) = bad.first() => {
                node.follow(path)
            }
            _ => node,
        }
        .problem(error.to_string())
    })
}

pub(super) fn is_disabled(catalogue: &Catalogue, row: &Row) -> Result<bool, Problem> {
    let Some(disabled) = &row.disabled else { return Ok(false) };
    Ok(match evaluate(catalogue, disabled, &Map::new())? {
        Value::Null => false,
        Value::Bool(truth) => truth,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(_) | Value::Object(_) => true,
    })
}
