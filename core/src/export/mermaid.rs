//! Exports a topology as a Mermaid diagram.

use crate::{Declaration, Destination, ExchangeKind, FieldValue, Headers, Topology};
use smol_str::SmolStr;
use std::{collections::HashMap, time::Duration};

/// Renders `topology` as a Mermaid flowchart.
///
/// Bindings are solid arrows; dead-lettering, delays and alternate exchanges are dotted. A queue
/// with a handler has a thick border, and a plugin's exchange is labelled with its type.
#[doc(alias("diagram", "graph"))]
pub fn mermaid(topology: &Topology) -> String {
    let mut chart = Flowchart::default();
    for declaration in &topology.declarations {
        if let Declaration::Exchange(spec) = declaration
            && let ExchangeKind::Plugin(exchange_type) = spec.kind
        {
            chart.plugin_types.insert(spec.name.clone(), exchange_type);
        }
    }
    for declaration in &topology.declarations {
        match declaration {
            Declaration::Exchange(spec) => {
                let from = chart.add_node(Destination::Exchange(spec.name.clone()));
                if let Some(alternate) = get_text_argument(&spec.arguments, "alternate-exchange") {
                    let to = chart.add_node(Destination::Exchange(alternate.into()));
                    chart.add_edge(from, "-.->", "unroutable", to);
                }
            }
            Declaration::ExistingExchange(name) => {
                chart.add_node(Destination::Exchange(name.clone()));
            }
            Declaration::ExistingQueue(name) | Declaration::DeadLetterQueue(name) => {
                chart.add_node(Destination::Queue(name.clone()));
            }
            Declaration::Queue(spec) => {
                let from = chart.add_node(Destination::Queue(spec.name.clone()));
                if let Some(target) = get_dead_letter_target(&spec.arguments) {
                    let ttl = spec.arguments.get("x-message-ttl").and_then(FieldValue::as_i64);
                    let label = match ttl.filter(|_| !topology.consumed.contains(&spec.name)) {
                        Some(ttl) => {
                            format!("after {:?}", Duration::from_millis(ttl.unsigned_abs()))
                        }
                        None => "dead letters".into(),
                    };
                    let to = chart.add_node(target);
                    chart.add_edge(from, "-.->", &label, to);
                }
            }
            Declaration::Binding(spec) => {
                let from = chart.add_node(Destination::Exchange(spec.source.clone()));
                let to = chart.add_node(spec.destination.clone());
                let headers = spec.arguments.iter().map(|(name, value)| {
                    let number = || value.as_i64().map(|n| n.to_string());
                    let value = value.as_str().map(String::from).or_else(number);
                    value.map_or(name.to_string(), |value| format!("{name}={value}"))
                });
                let words: Vec<_> =
                    [spec.routing_key.to_string()].into_iter().chain(headers).collect();
                chart.add_edge(from, "-->", words.join(" ").trim(), to);
            }
        }
    }
    for queue in &topology.consumed {
        let id = chart.add_node(Destination::Queue(queue.clone()));
        chart.edges += &format!("    style n{id} stroke-width:3px\n");
    }
    format!("flowchart LR\n{}{}", chart.nodes, chart.edges)
}

#[derive(Default)]
struct Flowchart {
    ids: HashMap<Destination, usize>,
    plugin_types: HashMap<SmolStr, &'static str>,
    nodes: String,
    edges: String,
}

impl Flowchart {
    fn add_node(&mut self, node: Destination) -> usize {
        let next_id = self.ids.len();
        *self.ids.entry(node).or_insert_with_key(|node| {
            self.nodes += &match node {
                Destination::Exchange(name) => {
                    let label = match self.plugin_types.get(name) {
                        Some(exchange_type) => format!("{name} ({exchange_type})"),
                        None => name.to_string(),
                    };
                    format!("    n{next_id}{{{{{}}}}}\n", quote_label(&label))
                }
                Destination::Queue(name) => format!("    n{next_id}[{}]\n", quote_label(name)),
            };
            next_id
        })
    }

    fn add_edge(&mut self, from: usize, arrow: &str, label: &str, to: usize) {
        let label =
            if label.is_empty() { String::new() } else { format!("|{}|", quote_label(label)) };
        self.edges += &format!("    n{from} {arrow}{label} n{to}\n");
    }
}

fn get_text_argument<'a>(arguments: &'a Headers, name: &str) -> Option<&'a str> {
    arguments.get(name)?.as_str()
}

fn get_dead_letter_target(arguments: &Headers) -> Option<Destination> {
    Some(match get_text_argument(arguments, "x-dead-letter-exchange")? {
        "" => Destination::Queue(get_text_argument(arguments, "x-dead-letter-routing-key")?.into()),
        exchange => Destination::Exchange(exchange.into()),
    })
}

/// Quotes `label`. Mermaid interprets HTML and Markdown even inside quotes, so punctuation is
/// replaced by entity codes.
fn quote_label(label: &str) -> String {
    let escape = |character: char| {
        if character.is_alphanumeric() || " .-=".contains(character) {
            character.to_string()
        } else {
            format!("#{};", u32::from(character))
        }
    };
    format!("\"{}\"", label.chars().map(escape).collect::<String>())
}
