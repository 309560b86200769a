//! The CLI against a broker that reports version 4.3.
//!
//! A proxy rewrites the version in the handshake of an older broker. That broker still counts every
//! requeue, as a cluster does during an upgrade to 4.3.

use crate::fixture::{CliFixture, CommandOutput, DLQ, run_command};
use rabbitkit_testkit::live::json;
use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

/// The class and method ids of `basic.nack`.
const NACK_METHOD: [u8; 4] = [0, 60, 0, 120];

fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 7];
    stream.read_exact(&mut frame)?;
    let size = u32::from_be_bytes(frame[3..].try_into().unwrap());
    frame.resize(8 + size as usize, 0);
    stream.read_exact(&mut frame[7..]).map(|()| frame)
}

/// Relays one connection until it ends, and returns how many `basic.nack` frames the client sent.
fn relay_connection(mut client: TcpStream, mut broker: TcpStream) -> io::Result<usize> {
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    io::copy(&mut (&client).take(8), &mut broker)?;
    let mut start = read_frame(&mut broker)?;
    let key = b"\x07versionS";
    let index = start.windows(key.len()).position(|window| window == key).unwrap() + key.len() + 4;
    let length = usize::from(start[index - 1]);
    start[index..index + length].copy_from_slice(format!("{:0<length$}", "4.3.").as_bytes());
    client.write_all(&start)?;

    let mut source = broker.try_clone()?;
    let mut sink = client.try_clone()?;
    thread::spawn(move || io::copy(&mut source, &mut sink).and(sink.shutdown(Shutdown::Both)));
    let mut nack_count = 0;
    while let Ok(frame) = read_frame(&mut client)
        && broker.write_all(&frame).is_ok()
    {
        nack_count += usize::from(frame[0] == 1 && frame[7..11] == NACK_METHOD);
    }
    let _ = broker.shutdown(Shutdown::Both);
    Ok(nack_count)
}

/// Runs the CLI through the proxy, and returns its result and the number of nacks.
fn run_as_4_3(fixture: &CliFixture, line: &str) -> (CommandOutput, usize) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut command = fixture.build_command(line);
    command.env("AMQP_URL", fixture.namespace.url_via(listener.local_addr().unwrap()));
    let runner = thread::spawn(move || run_command(&mut command));
    let mut relays = Vec::new();
    while !runner.is_finished() {
        let Ok((client, _)) = listener.accept() else {
            thread::sleep(std::time::Duration::from_millis(5));
            continue;
        };
        client.set_nonblocking(false).unwrap();
        let broker = TcpStream::connect(fixture.namespace.address()).unwrap();
        relays.push(thread::spawn(move || relay_connection(client, broker).unwrap()));
    }
    (runner.join().unwrap(), relays.into_iter().map(|relay| relay.join().unwrap()).sum())
}

#[test]
#[ignore = "needs RabbitMQ"]
fn inspection_requeues_each_message_with_nack() {
    let fixture = CliFixture::new();
    // With a limit an older broker requeues to the front, as 4.3 always does.
    fixture.namespace.set_policy("limit", r"\.dlq$", json!({ "delivery-limit": 20 }));
    fixture.publish_dead_letters(DLQ, 400);
    let (inspection, nack_count) = run_as_4_3(&fixture, "dlq inspect orders.dlq --json");
    assert_eq!(inspection.assert_success().parse_json_lines().len(), 400);
    assert_eq!(nack_count, 400);

    run_as_4_3(&fixture, "dlq replay orders.dlq --error declined")
        .0
        .assert_exit(0, "replayed 200 of 400");
    for (queue, first) in [(DLQ, 0), ("orders", 1)] {
        let mut numbers = fixture.consume_numbers(queue);
        // RabbitMQ 3 reorders a burst of more than 32 nacks, which the CLI never sends it.
        if fixture.is_rabbitmq_3() {
            numbers.sort_unstable();
        }
        assert_eq!(numbers, Vec::from_iter((first..400).step_by(2)), "in {queue}");
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn messages_are_restored_if_the_cluster_still_counts_nacks() {
    let fixture = CliFixture::empty();
    fixture.declare_queue("limited", json!({ "x-queue-type": "quorum", "x-delivery-limit": 1 }));
    fixture.publish_dead_letters("limited", 5);
    run_as_4_3(&fixture, "dlq inspect limited").0.assert_success();
    run_as_4_3(&fixture, "dlq inspect limited").0.assert_exit(1, "dropped 5 of the messages");
    fixture.assert_contents("limited", 0..5);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn apply_omits_the_consumer_timeout_of_a_classic_queue() {
    let fixture = CliFixture::empty();
    let queues = ["classic", "quorum"].map(|queue_type| {
        let arguments = json!({ "x-queue-type": queue_type, "x-consumer-timeout": 60_000 });
        json!({ "name": queue_type, "arguments": arguments })
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({ "queues": queues }).to_string()).unwrap();
    run_as_4_3(&fixture, &format!("topology apply {}", file.path().display())).0.assert_success();
    let get_timeout =
        |queue| fixture.namespace.queue(queue).unwrap()["arguments"]["x-consumer-timeout"].as_i64();
    assert_eq!(get_timeout("classic"), None);
    assert_eq!(get_timeout("quorum"), Some(60_000));
}
