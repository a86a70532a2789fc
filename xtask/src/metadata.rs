//! The workspace's packages as their manifests declare them, from `cargo metadata`. It resolves and builds nothing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::Run;
use crate::workspace;

/// Paths are relative to the top of the checkout.
#[derive(Default)]
pub struct Package {
    pub name: String,
    pub dir: PathBuf,
    /// The root files of its library and programs: no tests, examples or build script.
    pub crate_roots: Vec<PathBuf>,
    /// Direct normal and build dependencies: no development ones.
    pub dependencies: Vec<Dependency>,
    /// What each feature turns on.
    pub features: BTreeMap<String, Vec<String>>,
}

#[derive(Default)]
pub struct Dependency {
    /// The package's own name, even if the manifest renames it.
    pub name: String,
    pub is_renamed: bool,
    pub is_optional: bool,
    pub is_for_build_script: bool,
    pub is_third_party: bool,
    pub features: Vec<String>,
}

pub fn packages() -> Result<Vec<Package>> {
    let json = workspace::cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&json)?;
    let top = PathBuf::from(text(&metadata["workspace_root"])?);
    list(&metadata["packages"])?.iter().map(|json| package(json, &top)).collect()
}

fn package(json: &Value, top: &Path) -> Result<Package> {
    let relative = |path: &Value| Ok(Path::new(&text(path)?).strip_prefix(top)?.to_owned());
    let is_library_or_program =
        |target: &&Value| !matches!(target["kind"][0].as_str(), Some("test" | "bench" | "example" | "custom-build"));
    let targets = list(&json["targets"])?.iter().filter(is_library_or_program);
    let dependencies = list(&json["dependencies"])?.iter().filter(|dependency| dependency["kind"] != "dev");
    Ok(Package {
        name: text(&json["name"])?,
        crate_roots: targets.map(|target| relative(&target["src_path"])).collect::<Result<_>>()?,
        dir: relative(&json["manifest_path"])?.parent().context("a manifest is in no directory")?.to_owned(),
        dependencies: dependencies.map(dependency).collect::<Result<_>>()?,
        features: serde_json::from_value(json["features"].clone())?,
    })
}

fn dependency(json: &Value) -> Result<Dependency> {
    Ok(Dependency {
        name: text(&json["name"])?,
        is_renamed: !json["rename"].is_null(),
        is_optional: json["optional"] == true,
        is_for_build_script: json["kind"] == "build",
        is_third_party: json["path"].is_null(),
        features: serde_json::from_value(json["features"].clone())?,
    })
}

fn list(json: &Value) -> Result<&Vec<Value>> {
    json.as_array().with_context(|| format!("read cargo's metadata: {json} is not a list"))
}

fn text(json: &Value) -> Result<String> {
    Ok(json.as_str().with_context(|| format!("read cargo's metadata: {json} is not a string"))?.to_owned())
}
