//! A seccomp profile in Docker's format, checked and spelt so that every runtime applies all of it.

use serde_json::{Map, Value};

/// What a key holds.
#[derive(Clone, Copy)]
enum Shape {
    Text,
    /// The name of a call or the like. A runtime passes over one that it does not know.
    Name,
    /// One of these words, after this prefix.
    Word(&'static str, &'static [&'static str]),
    Number,
    List(&'static Shape),
    /// These keys, of which those that start with `!` must be there.
    Object(&'static [(&'static str, Shape)]),
}

use Shape::{List, Name, Number, Object, Text, Word};

const NAMES: Shape = List(&Name);
const ACTION: Shape = Word(
    "SCMP_ACT_",
    &["ALLOW", "ERRNO", "KILL", "KILL_PROCESS", "KILL_THREAD", "LOG", "NOTIFY", "TRACE", "TRAP"],
);
const OPERATOR: Shape = Word("SCMP_CMP_", &["EQ", "GE", "GT", "LE", "LT", "MASKED_EQ", "NE"]);
const ARGUMENT: Shape =
    Object(&[("index", Number), ("value", Number), ("valueTwo", Number), ("!op", OPERATOR)]);
const CONDITION: Shape = Object(&[("caps", NAMES), ("arches", NAMES), ("minKernel", Text)]);
const RULE: Shape = Object(&[
    ("name", Name),
    ("names", NAMES),
    ("!action", ACTION),
    ("errnoRet", Number),
    ("errno", Text),
    ("args", List(&ARGUMENT)),
    ("includes", CONDITION),
    ("excludes", CONDITION),
]);
const PROFILE: Shape = Object(&[
    ("!defaultAction", ACTION),
    ("defaultErrnoRet", Number),
    ("defaultErrno", Text),
    ("architectures", NAMES),
    ("archMap", List(&Object(&[("!architecture", Text), ("subArchitectures", NAMES)]))),
    ("flags", NAMES),
    ("listenerPath", Text),
    ("listenerMetadata", Text),
    ("syscalls", List(&RULE)),
]);

/// The profile with each key in its usual spelling. The error names the place of a fault.
pub(super) fn canonical(profile: &Value) -> Result<Value, String> {
    let profile = read(profile, PROFILE, "the profile")?;
    let is_given = |value: &Value| !matches!(&*value.to_string(), "null" | "[]" | "\"\"");
    if is_given(&profile["architectures"]) && is_given(&profile["archMap"]) {
        return Err("it has both `architectures` and `archMap`".to_owned());
    }
    let mut rules = profile["syscalls"].as_array().into_iter().flatten();
    match rules.position(|rule| is_given(&rule["name"]) && is_given(&rule["names"])) {
        Some(number) => Err(format!("syscalls[{number}] has both `name` and `names`")),
        None => Ok(profile),
    }
}

fn read(value: &Value, shape: Shape, at: &str) -> Result<Value, String> {
    let expected = match (shape, value) {
        (Text, Value::String(_)) => return Ok(value.clone()),
        (Name, Value::String(name))
            if name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_') =>
        {
            return Ok(value.clone());
        }
        (Number, _) if value.is_u64() => return Ok(value.clone()),
        (Word(prefix, words), _) => {
            let word = value.as_str().and_then(|text| text.strip_prefix(prefix));
            if word.is_some_and(|word| words.contains(&word)) {
                return Ok(value.clone());
            }
            &format!("{prefix} and one of {}", words.join(", "))
        }
        (List(item), Value::Array(items)) => {
            let each = |(number, value)| read(value, *item, &format!("{at}[{number}]"));
            return items.iter().enumerate().map(each).collect();
        }
        (Object(keys), Value::Object(given)) => return object(given, keys, at),
        (Text, _) => "text",
        (Name, _) => "a name of letters, digits and _",
        (Number, _) => "a whole number that is not negative",
        (List(_), _) => "a list",
        (Object(_), _) => "an object",
    };
    Err(format!("{at} is {:.60}, where it must be {expected}", value.to_string()))
}

fn object(given: &Map<String, Value>, keys: &[(&str, Shape)], at: &str) -> Result<Value, String> {
    let mut object = Map::new();
    for (key, value) in given.iter().filter(|(_, value)| !value.is_null()) {
        let names = keys.iter().map(|(name, shape)| (name.trim_start_matches('!'), *shape));
        match names.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(key)) {
            Some((name, shape)) => {
                let place = format!("{at}.{name}");
                let value = read(value, shape, place.trim_start_matches("the profile."))?;
                if object.insert(name.to_owned(), value).is_some() {
                    return Err(format!("{at} has `{name}` twice"));
                }
            }
            // Other text is a comment. A list or an object is a rule that would be dropped.
            None if (value.is_array() || value.is_object())
                && !key.to_lowercase().contains("comment") =>
            {
                return Err(format!(
                    "{at} has the unknown key {:?}",
                    sandbox_driver_api::excerpt(key)
                ));
            }
            None => {}
        }
    }
    for (name, _) in keys {
        match name.strip_prefix('!') {
            Some(name) if !object.contains_key(name) => {
                return Err(format!("{at} has no `{name}`"));
            }
            // Go reads a number that is left out as 0.
            None if ["index", "value"].contains(name) => {
                _ = object.entry(*name).or_insert(0.into())
            }
            _ => {}
        }
    }
    Ok(object.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_are_read_in_any_case_and_none_is_dropped() {
        let given = json!({"DefaultAction": "SCMP_ACT_ALLOW", "Syscalls": [
            {"NAMES": ["mkdir"], "Action": "SCMP_ACT_ERRNO", "comment": "", "Args": [{"Op": "SCMP_CMP_NE"}], "Includes": null},
        ]});
        let expected = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": ["mkdir"], "action": "SCMP_ACT_ERRNO", "args": [{"op": "SCMP_CMP_NE", "index": 0, "value": 0}]},
        ]});
        assert_eq!(canonical(&given), Ok(expected));
    }

    #[test]
    fn a_fault_is_named_with_its_place() {
        let with = |key: &str, value| json!({"defaultAction": "SCMP_ACT_ALLOW", key: value});
        for (profile, named) in [
            (json!(null), "must be an object"),
            (json!({}), "has no `defaultAction`"),
            (with("syscals", json!([{}])), "unknown key \"syscals\""),
            (with("DEFAULTACTION", json!("SCMP_ACT_LOG")), "twice"),
            (with("syscalls", json!([{"names": "read"}])), "syscalls[0].names is \"read\""),
            (with("syscalls", json!([{"names": ["read "]}])), "syscalls[0].names[0] is \"read \""),
            (with("syscalls", json!([{"action": "DENY"}])), "syscalls[0].action is \"DENY\""),
        ] {
            let error = canonical(&profile).unwrap_err();
            assert!(error.contains(named), "{error}");
        }
    }
}
