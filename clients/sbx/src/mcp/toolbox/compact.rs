//! Cuts a result to a size that a model's context can afford. Nothing here does I/O.

use sandboxd_output::HeadTail;
use serde_json::Value;

/// A text is not cut shorter than this while there is a list to shorten.
const SHORTEST_TEXT: usize = 200;

/// The size of a result as a model gets it.
pub fn size(result: &Value) -> usize {
    result.to_string().len()
}

/// What `render` gives for the largest number up to `most` at which that fits in `budget`, or else for 0.
pub fn largest(most: usize, budget: usize, render: impl Fn(usize) -> Value) -> Value {
    let (mut fitting, mut too_large, mut next) = (0, most + 1, most);
    while fitting + 1 < too_large {
        if size(&render(next)) <= budget {
            fitting = next;
        } else {
            too_large = next;
        }
        next = fitting.midpoint(too_large);
    }
    render(fitting)
}

/// Cuts the middle out of the longest texts, and if that is not enough, out of the longest lists.
pub fn fit(result: Value, budget: usize, advice: &str) -> Value {
    if size(&result) <= budget {
        return result;
    }
    let render = |text_bytes, list_items| {
        let mut left_out = 0;
        let mut cut = cut_value(&result, text_bytes, list_items, advice, &mut left_out);
        if left_out > 0 {
            add_note(&mut cut, &format!("{left_out} items were left out of the middle of a list; {advice}."));
        }
        cut
    };
    if size(&render(SHORTEST_TEXT, usize::MAX)) <= budget {
        largest(budget, budget, |more| render(SHORTEST_TEXT + more, usize::MAX))
    } else {
        largest(budget, budget, |items| render(SHORTEST_TEXT, items))
    }
}

/// Adds a sentence to a result's `note`.
pub fn add_note(result: &mut Value, sentence: &str) {
    let note = result["note"].as_str().map_or_else(|| sentence.to_owned(), |earlier| format!("{earlier} {sentence}"));
    result["note"] = note.into();
}

/// Leaves out what a model cannot use, and says in words what the sandbox refused.
pub fn for_model(mut result: Value) -> Value {
    let forget_sandbox = |value: &mut Value| drop(value.as_object_mut().map(|fields| fields.remove("sandbox_id")));
    forget_sandbox(&mut result);
    result.get_mut("processes").and_then(Value::as_array_mut).into_iter().flatten().for_each(forget_sandbox);
    if result["denials"].as_array().is_some_and(|denials| !denials.is_empty()) {
        add_note(
            &mut result,
            "The sandbox's rules refused what `denials` lists. It is not an outage, and a retry fails the same way. \
             Only the user can lift a rule: if you need that, pass on the hint.",
        );
    }
    result
}

fn cut_value(value: &Value, text_bytes: usize, list_items: usize, advice: &str, left_out: &mut usize) -> Value {
    match value {
        Value::String(text) => {
            let mut whole = HeadTail::unbounded();
            whole.push(text.as_bytes());
            let cut = whole.excerpt(text_bytes, |_| advice.to_owned());
            if cut.len() < text.len() { String::from_utf8_lossy(&cut).into() } else { value.clone() }
        }
        Value::Array(items) => {
            let kept = items.len().min(list_items);
            *left_out += items.len() - kept;
            let ends = items[..kept / 2].iter().chain(&items[items.len() - kept.div_ceil(2)..]);
            ends.map(|item| cut_value(item, text_bytes, list_items, advice, left_out)).collect()
        }
        Value::Object(fields) => {
            let mut cut = |key: &str, field: &Value| match key {
                "note" => field.clone(),
                _ => cut_value(field, text_bytes, list_items, advice, left_out),
            };
            fields.iter().map(|(key, field)| (key.clone(), cut(key, field))).collect()
        }
        _ => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_result_fills_its_budget_whatever_its_escapes_cost() {
        for unit in ["x", "\u{1}", "é", "\"\n"] {
            let text = format!("first{}last", unit.repeat(50_000));
            let cut = fit(json!({ "output": text, "cwd": "/src", "exit_code": 1 }), 8000, "ask");
            assert!((7950..=8000).contains(&size(&cut)), "{unit:?}: {}", size(&cut));
            let output = cut["output"].as_str().unwrap();
            assert!(output.starts_with("first") && output.ends_with("last") && !output.contains('\u{fffd}'));
            assert_eq!((&cut["cwd"], &cut["exit_code"]), (&json!("/src"), &json!(1)));
        }
    }

    #[test]
    fn a_long_list_keeps_its_ends() {
        let cut = fit(json!({ "lines": (0..5000).collect::<Vec<_>>() }), 1000, "ask");
        let lines = cut["lines"].as_array().unwrap();
        assert!(size(&cut) <= 1000);
        assert_eq!((lines.first(), lines.last()), (Some(&json!(0)), Some(&json!(4999))));
        assert!(cut["note"].as_str().unwrap().starts_with(&format!("{} items", 5000 - lines.len())));
    }
}
