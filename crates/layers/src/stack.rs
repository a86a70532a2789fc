//! Looks up directories in a copy's layers as overlayfs does, with opaque marks and redirects.

use std::collections::HashMap;

use sandbox_core::overlay_xattrs::OverlayXattrs;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use crate::entry::{Place, Trees};
use crate::overlay_xattrs::{ReadXattrs, read_xattrs};
use crate::path::RelPath;

/// What one directory of the sandbox is made of.
#[derive(Default)]
pub struct Merged {
    /// Its directories in the copy's layers, top first.
    pub parts: Vec<Place>,
    /// The host's directory that shows through them, if the host has it.
    pub lower: Option<RelPath>,
    /// Whether it was the host's, and the sandbox renamed it.
    pub is_hosts_renamed: bool,
}

impl Merged {
    pub fn top(trees: &Trees) -> Self {
        let parts = (0..trees.layers()).map(|layer| Place { layer, path: RelPath::default() }).collect();
        Self { parts, lower: Some(RelPath::default()), is_hosts_renamed: false }
    }
}

/// Reads the overlay's attributes for lookups, and keeps those that it has read.
pub struct Lookup<'a> {
    read: &'a ReadXattrs<'a>,
    known: HashMap<Place, OverlayXattrs>,
}

impl<'a> Lookup<'a> {
    pub fn new(read: &'a ReadXattrs<'a>) -> Self {
        Self { read, known: HashMap::new() }
    }

    /// Reads ahead what the lookups of these directories need, which takes fewer calls.
    pub fn prefetch(&mut self, trees: &mut Trees, places: Vec<Place>) -> Result<()> {
        let xattrs = read_xattrs(trees, &places, self.read)?;
        self.known.extend(places.into_iter().zip(xattrs));
        Ok(())
    }

    /// The directory `name` in `parent`. It follows `ovl_lookup` in the kernel's `fs/overlayfs/namei.c`.
    pub fn directory(&mut self, trees: &mut Trees, parent: &Merged, name: &[u8]) -> Result<Merged> {
        // What to look for in the next layer: a path from `parent`, or after an absolute redirect from the top.
        let (mut wanted, mut is_absolute) = (RelPath::default().join(name), false);
        let (mut merged, mut is_renamed) = (Merged::default(), false);
        for layer in 0..trees.layers() {
            let start = match parent.parts.iter().find(|part| part.layer == layer) {
                _ if is_absolute => RelPath::default(),
                Some(part) => part.path.clone(),
                None => continue,
            };
            let (whole, mut is_last_layer) = (wanted.clone(), false);
            for prefix in whole.prefixes() {
                let place = Place { layer, path: start.concat(&prefix) };
                match trees.layer(layer).node(&place.path).step_with(|| format!("look at {}", place.path))? {
                    None => break,
                    Some(node) if !node.is_dir() => return Ok(merged),
                    Some(_) => {}
                }
                let (xattrs, rest) = (self.xattrs(trees, &place)?, whole.strip(&prefix).unwrap_or_default());
                if rest.is_top() {
                    is_renamed |= xattrs.redirect.is_some();
                    merged.is_hosts_renamed = xattrs.redirect.is_some() || is_renamed && xattrs.origin;
                    merged.parts.push(place);
                }
                let Some(redirect) = xattrs.redirect.filter(|_| !xattrs.opaque) else {
                    is_last_layer |= xattrs.opaque;
                    continue;
                };
                match RelPath::parse(&redirect).filter(|target| !target.is_top()) {
                    // It leads out of any opaque directory above it.
                    Some(target) if redirect.starts_with(b"/") => {
                        (wanted, is_absolute, is_last_layer) = (target.concat(&rest), true, false);
                    }
                    Some(target) if !redirect.contains(&b'/') => {
                        let above = rest.names().fold(wanted.parent(), |path, _| path.parent());
                        wanted = above.concat(&target).concat(&rest);
                    }
                    _ => return Ok(merged),
                }
            }
            if is_last_layer {
                return Ok(merged);
            }
        }
        merged.lower = if is_absolute { Some(wanted) } else { parent.lower.as_ref().map(|it| it.concat(&wanted)) };
        Ok(merged)
    }

    fn xattrs(&mut self, trees: &mut Trees, place: &Place) -> Result<OverlayXattrs> {
        if !self.known.contains_key(place) {
            self.prefetch(trees, vec![place.clone()])?;
        }
        Ok(self.known.get(place).cloned().unwrap_or_default())
    }
}
