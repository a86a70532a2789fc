//! Replays the seeds, among which is each input that once found a fault, and every start of each.

#[test]
fn every_seed_passes() {
    for (name, target) in sandboxd_fuzz::TARGETS {
        let seeds = std::fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let seeds: Vec<_> = seeds.map(|entry| entry.unwrap().path()).collect();
        assert!(!seeds.is_empty(), "{name} has no seeds");
        for path in seeds {
            println!("{}", path.display());
            let seed = std::fs::read(path).unwrap();
            (0..=seed.len()).for_each(|length| target(&seed[..length]));
        }
    }
}
