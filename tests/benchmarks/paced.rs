//! One rank of the Rust crate for the works that compute between calls. `paced RANK` prints its
//! address, reads all addresses, and answers each line `time _ _ WORK _ CALLS` in microseconds.
use std::time::{Duration, Instant};
use ts_collective::{Group, Listener, Mesh, Reduce};

fn main() {
    let rank: usize = std::env::args().nth(1).unwrap().parse().unwrap();
    let listener = Listener::bind("127.0.0.1").unwrap();
    println!("127.0.0.1:{}", listener.port().unwrap());
    let mut input = std::io::stdin().lines().map(Result::unwrap);
    let everyone: Vec<String> = input.next().unwrap().split(' ').map(str::to_owned).collect();
    let mut mesh = Mesh::connect(rank, listener, &everyone, Duration::from_secs(30)).unwrap();
    let world = Group::new(0, (0..everyone.len()).collect(), rank).unwrap();
    println!("connected");

    for request in input {
        let fields: Vec<&str> = request.split(' ').collect();
        let rounds: u32 = fields[5].parse().unwrap();
        // As `PACED` in works.py has them.
        let (millis, calls) = match (fields[3], rank) {
            ("after_work", _) => (1, 1),
            (_, 0) => (5, 2),
            _ => (0, 2),
        };
        let mut in_calls = Duration::ZERO;
        for _ in 0..rounds {
            let until = Instant::now() + Duration::from_millis(millis);
            while Instant::now() < until {}
            let began = Instant::now();
            for _ in 0..calls {
                mesh.all_reduce(&world, &[1], Reduce::Sum).unwrap();
            }
            in_calls += began.elapsed();
        }
        println!("{}", (in_calls / rounds).as_nanos() as f64 / 1e3);
    }
}
