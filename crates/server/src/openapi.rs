//! The OpenAPI 3.1 document of a list of operations.

use std::collections::BTreeSet;

use sandbox_driver_wire::{ClientMessage, ErrorBody, ServerMessage};
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::operation::{Content, EVENTS, JSON, Operation};

const SCHEMAS: &str = "/components/schemas/";
/// Where a request's types are until it is known which differ from a reply's.
const INPUTS: &str = "/components/inputs/";

/// A type can be read in more forms than it is written in, so each direction has a generator.
struct Generators {
    input: SchemaGenerator,
    output: SchemaGenerator,
}

pub(crate) fn document<'a>(operations: impl Iterator<Item = &'a Operation>) -> Value {
    let settings = |path: &'static str| {
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = path.into())
    };
    let mut generators = Generators {
        input: settings(INPUTS).for_deserialize().into_generator(),
        output: settings(SCHEMAS).for_serialize().into_generator(),
    };
    let mut paths = json!({});
    for operation in operations {
        paths[&operation.path][operation.method.as_str().to_lowercase()] =
            generators.describe(operation);
    }
    let error = generators.output.subschema_for::<ErrorBody>();
    generators.input.subschema_for::<ClientMessage>();
    generators.output.subschema_for::<ServerMessage>();

    let (inputs, mut schemas) =
        (generators.input.take_definitions(true), generators.output.take_definitions(true));
    let differing = differing(&inputs, &schemas);
    for (name, mut schema) in inputs {
        resolve(&mut schema, &differing);
        schemas.insert(input_name(&name, &differing), schema);
    }
    resolve(&mut paths, &differing);
    let mut document = json!({
        "openapi": "3.1.0",
        "info": {
            "title": "sandbox-driver",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Sandboxes with a status that tells the truth. A later server may add fields, \
                and words to any enum in a reply.",
            "license": {"name": env!("CARGO_PKG_LICENSE"), "identifier": env!("CARGO_PKG_LICENSE")},
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "responses": {
                "Error": {"description": "The call has failed.", "content": {JSON: {"schema": error}}},
            },
            "schemas": schemas,
        },
    });
    // The order must not depend on whether another crate turns on `preserve_order`.
    document.sort_all_objects();
    document
}

impl Generators {
    fn describe(&mut self, operation: &Operation) -> Value {
        let mut success = json!({"description": match operation.status {
            101 => "A WebSocket. Its text messages are ClientMessage and ServerMessage.",
            _ => "The call is done.",
        }});
        for reply in &operation.replies {
            success["content"][reply.media_type] = media(reply, &mut self.output);
        }
        let error = json!({"$ref": "#/components/responses/Error"});
        let mut described = json!({
            "operationId": operation.id,
            "summary": operation.summary,
            "parameters": self.parameters(operation),
            "responses": {operation.status.to_string(): success, "4XX": error, "5XX": error},
        });
        if let Some((body, required)) = &operation.body {
            let content = json!({body.media_type: media(body, &mut self.input)});
            described["requestBody"] = json!({"required": required, "content": content});
        }
        if operation.is_public {
            described["security"] = json!([]);
        }
        described
    }

    fn parameters(&mut self, operation: &Operation) -> Vec<Value> {
        let names =
            operation.path.split('/').filter_map(|own| own.strip_prefix('{')?.strip_suffix('}'));
        let mut all = Vec::from_iter(names.map(|name| {
            let schema = match name {
                "port" => json!({"type": "integer", "minimum": 0, "maximum": u16::MAX}),
                _ => json!({"type": "string", "minLength": 1}),
            };
            json!({"name": name, "in": "path", "required": true, "schema": schema})
        }));
        let in_query = |name: &str, about: &Value, required: bool, schema: &Value| json!({"name": name, "in": "query", "description": about, "required": required, "schema": schema});
        for own in &operation.parameters {
            let schema = (own.schema)(&mut self.input);
            all.push(in_query(own.name, &own.about.into(), own.required, schema.as_value()));
        }
        let options = operation.options.map(|describe| describe(&mut self.input).to_value());
        let fields = options.as_ref().and_then(|options| options["properties"].as_object());
        for (name, field) in std::collections::BTreeMap::from_iter(fields.into_iter().flatten()) {
            let schema = match name.as_str() {
                "mode" => json!({"type": "string", "pattern": "^[0-7]+$"}),
                _ => never_null(field),
            };
            all.push(in_query(name, &field["description"], false, &schema));
        }
        all
    }
}

fn media(content: &Content, generator: &mut SchemaGenerator) -> Value {
    match content.schema.map(|describe| describe(generator)) {
        // OpenAPI 3.1 has no word for the items of a stream. This is the one that 3.2 has.
        Some(event) if content.media_type == EVENTS => json!({"x-itemSchema": event}),
        Some(schema) => json!({"schema": schema}),
        None => json!({"schema": {"type": "string", "format": "binary"}}),
    }
}

/// A query leaves out what JSON gives as null.
fn never_null(field: &Value) -> Value {
    let mut schema = field["anyOf"].get(0).unwrap_or(field).clone();
    if let Some(fields) = schema.as_object_mut() {
        fields.retain(|key, _| key != "description" && key != "default");
        if let Some(Value::Array(types)) = fields.get("type") {
            fields["type"] = types[0].clone();
        }
    }
    schema
}

/// The types that a request has in another form than a reply, or that contain one.
fn differing(inputs: &Map<String, Value>, outputs: &Map<String, Value>) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    loop {
        let differs = |(name, input): &(&String, &Value)| {
            let mut input = (*input).clone();
            resolve(&mut input, &found);
            outputs.get(*name).is_some_and(|output| *output != input)
        };
        let now = BTreeSet::from_iter(inputs.iter().filter(differs).map(|(name, _)| name.clone()));
        if now == found {
            return found;
        }
        found = now;
    }
}

fn input_name(name: &str, differing: &BTreeSet<String>) -> String {
    if differing.contains(name) { format!("{name}Input") } else { name.to_owned() }
}

/// Points each reference to a request's type at its place in the document.
fn resolve(value: &mut Value, differing: &BTreeSet<String>) {
    match value {
        Value::String(text) => {
            if let Some(name) = text.strip_prefix('#').and_then(|path| path.strip_prefix(INPUTS)) {
                *text = format!("#{SCHEMAS}{}", input_name(name, differing));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| resolve(item, differing)),
        Value::Object(fields) => fields.values_mut().for_each(|field| resolve(field, differing)),
        _ => {}
    }
}
