//! Calls over real sockets.

use crate::*;
use bytes::Bytes;
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt, StreamExt};
use shardmill_base::{ErrorKind, Result};
use shardmill_shard::{Runtime, Socket, Tokio};
use std::time::Duration;

impl Identity for Pass {
    fn pass(&self) -> Pass {
        self.clone()
    }
}

fn pass(keyring: &Keyring) -> Pass {
    Pass { credential: keyring.generations().credential("tester"), ..keyring.pass() }
}

/// Serves one connection, and gives the test its calls.
async fn listen(keyring: &Keyring) -> (String, Calls) {
    let doorway = Doorway::open("127.0.0.1:0", 1).await.unwrap();
    let (address, keyring, (service, calls)) = (doorway.address().to_string(), keyring.clone(), Link::new());
    tokio::spawn(async move {
        let mut socket = Tokio::adopt(doorway.accept().await.0.into_std()?)?;
        let tls = || tls::Acceptor::new(tls::Source::Issued(keyring.clone(), vec!["node.test".into()])).unwrap();
        let tls = handshake::read_opening(&mut socket).await?.is_encrypted.then(tls);
        let (channel, proof) = handshake::authenticate(socket, tls.as_ref(), &keyring).await?;
        serve_calls::<Tokio>(channel, &proof.principal, service).await
    });
    (address, calls)
}

async fn open(address: &str, name: &str, is_encrypted: bool, pass: &Pass) -> Result<impl Socket + use<>> {
    let socket = Tokio::connect(address.parse().unwrap()).await?;
    handshake::introduce(socket, name, handshake::Opening { target: Target::Control, is_encrypted }, pass).await
}

async fn connected() -> (Link, Calls) {
    let keyring = Keyring::random();
    let (address, calls) = listen(&keyring).await;
    (Network::on_tokio(pass(&keyring)).control(&address), calls)
}

#[tokio::test]
async fn tls_takes_only_the_clusters_certificate_for_that_host_and_outlasts_rotations() {
    let mut generations = Generations::new(String::new());
    let early = pass(&Keyring::new(generations.clone()));
    (0..3 * 10).for_each(|_| generations.step(Duration::from_secs(60)));
    let (keyring, other) = (Keyring::new(generations), Generations::new(String::new()).authorities());
    let stranger = Pass { authorities: other, ..pass(&keyring) };
    for (name, pass, refusal) in [
        ("node.test:1", pass(&keyring), None),
        ("node.test:1", early, None),
        ("other.test:1", pass(&keyring), Some(ErrorKind::Denied)),
        ("node.test:1", stranger, Some(ErrorKind::Denied)),
    ] {
        let (address, _calls) = listen(&keyring).await;
        assert_eq!(open(&address, name, true, &pass).await.err().map(|it| it.kind), refusal);
    }
}

#[tokio::test]
async fn replies_find_their_callers_in_any_order() {
    let (link, mut calls) = connected().await;
    let first = link.send(wire::GetUsage {}.into()).await;
    let second = link.send(wire::GetUsage {}.into()).await;
    let (one, two) = (calls.next().await.unwrap(), calls.next().await.unwrap());
    assert_eq!(one.envelope.principal.as_deref(), Some("tester"));
    two.responder.reply(Ok(wire::Usage { cpu_micros: 2 }));
    assert_eq!(second.await.unwrap().reply.cpu_micros, 2);
    one.responder.answer(Err(ErrorKind::NoSpace.because("full")));
    assert_eq!(first.await.err(), Some(ErrorKind::NoSpace.because("full")));
}

#[tokio::test]
async fn a_repeatable_call_outlasts_a_connection_that_proves_dead_when_it_is_used() {
    let keyring = Keyring::random();
    let (address, mut unanswered) = listen(&keyring).await;
    let front = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (network, known) = (Network::on_tokio(pass(&keyring)), front.local_addr().unwrap().to_string());
    let relay = async |address: String| {
        let (mut near, mut far) = (front.accept().await?.0, tokio::net::TcpStream::connect(address).await?);
        tokio::io::copy_bidirectional(&mut near, &mut far).await
    };
    let restarting = async {
        futures::future::select(Box::pin(relay(address)), unanswered.next()).map(drop).await;
        let (address, mut calls) = listen(&keyring).await;
        tokio::spawn(async move { calls.next().await.unwrap().responder.reply(Ok(wire::Usage { cpu_micros: 2 })) });
        relay(address).await
    };
    tokio::select! {
        answer = Call::from(wire::GetUsage {}).exchange_anew(|| network.control(&known)) => {
            assert_eq!(answer.unwrap().reply.cpu_micros, 2);
        }
        ended = restarting => panic!("the second connection ended: {ended:?}"),
    }
}

#[tokio::test]
async fn a_stream_sends_only_within_its_credit_and_closes_on_drop() {
    let (link, mut calls) = connected().await;
    let write = |bytes| Call::from(wire::WritePackets { offset: 0 }).payload(vec![Bytes::from(vec![7; bytes])]);
    assert_eq!(link.exchange(write(1)).await.err().unwrap().kind, ErrorKind::Invalid);
    let accept = async { calls.next().await.unwrap().responder.open_stream(10) };
    let (stream, mut written) = futures::join!(link.open(wire::OpenBlock::default().into()), accept);
    let stream = stream.unwrap();
    let answer = stream.send(write(8)).await;
    assert!(stream.send(write(8)).now_or_never().is_none());
    let call = written.next().await.unwrap();
    assert_eq!(call.payload.concat(), [7; 8]);
    call.responder.reply(Ok(()));
    answer.await.unwrap();
    drop(stream.send(write(8)).await);
    drop(stream);
    assert_eq!(written.count().await, 1);
}

#[tokio::test]
async fn calls_are_metered_by_their_type() {
    let (link, mut calls) = connected().await;
    let payload = vec![Bytes::from(vec![7; 5000])];
    for outcome in [Ok(Answer { payload, ..Answer::new(()) }), Err(ErrorKind::NotFound.because("gone"))] {
        let answer = link.send(wire::VerifyBlock::default().into()).await;
        let call = calls.next().await.unwrap();
        tokio::time::sleep(Duration::from_millis(3)).await;
        call.responder.answer(outcome);
        drop(answer.await);
    }
    let meter = meter::read().requests.into_iter().find(|meter| meter.request == "VerifyBlock").unwrap();
    assert_eq!((meter.calls(), meter.failures), (2, 1));
    assert!((5000..5500).contains(&meter.bytes_out) && (1..500).contains(&meter.bytes_in), "{meter:?}");
    assert!(meter.micros >= 6000 && meter.quantile_micros(0.01) > Some(2500.0), "{meter:?}");
}

#[tokio::test]
async fn a_silent_service_fails_the_call_at_its_deadline() {
    let (link, _calls) = connected().await;
    let error = link.exchange(Call::from(wire::GetUsage {}).deadline(Duration::from_millis(10))).await.err().unwrap();
    assert!(error.kind == ErrorKind::Unreachable && error.message.contains("in time"), "{error}");
}

#[tokio::test]
async fn another_clusters_credential_is_refused() {
    let (address, calls) = listen(&Keyring::random()).await;
    let link = Network::on_tokio(Keyring::random()).control(&address);
    assert_eq!(link.call(wire::GetUsage {}).await.unwrap_err().kind, ErrorKind::Denied);
    assert_eq!(calls.count().await, 0);
}

#[tokio::test]
async fn a_malformed_message_gets_an_error_and_an_oversized_one_ends_the_connection() {
    let keyring = Keyring::random();
    let (address, calls) = listen(&keyring).await;
    let mut socket = open(&address, &address, false, &pass(&keyring)).await.unwrap();
    let garbage = frame::Frame::new(1, 0, &[0xee; 40], Vec::new(), None).unwrap();
    frame::write_all::<Tokio>(&mut socket, futures::stream::iter([garbage])).await.unwrap();
    let (_, reply) = frame::read_head(&mut socket).await.unwrap();
    assert!(wire::decode_reply(&reply).unwrap_err().message.contains("malformed"));
    socket.write_all(&[0xff; size_of::<frame::Header>()]).await.unwrap();
    assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(calls.count().await, 0);
}

#[tokio::test]
async fn an_answer_that_waits_for_a_caller_in_this_process_holds_none_of_the_services_memory() {
    let ((link, mut calls), budget) = (Link::new(), shardmill_base::Budget::new(10));
    let _unread = link.send(wire::ReadPackets::default().into()).await;
    calls.next().await.unwrap().responder.answer(Ok(Answer { permit: budget.try_reserve(10), ..Answer::new(()) }));
    assert_eq!(budget.available(), 10);
}

#[tokio::test]
async fn the_stored_bytes_of_version_1_are_understood_and_a_later_version_is_refused_by_name() {
    let stored = include_bytes!("../fixtures/version-1.bin");
    let mut socket = futures::io::Cursor::new(stored.to_vec());
    assert_eq!(handshake::read_opening(&mut socket).await.unwrap().target, Target::Shard(3));
    let (header, message) = frame::read_head(&mut socket).await.unwrap();
    assert_eq!(wire::decode_request(&message).unwrap().request, wire::WritePackets { offset: 65_504 }.into());
    let packet = frame::read_payload(&mut socket, &header).await.unwrap().concat();
    shardmill_base::packet::verify(&packet, wire::BlockName { owner: 7, serial: 9 }.into(), 65_504).unwrap();
    let (header, message) = frame::read_head(&mut socket).await.unwrap();
    std::assert_matches!(wire::decode_request(&message).unwrap().request, wire::Request::Push(_));
    let mut batch = frame::read_payload(&mut socket, &header).await.unwrap().remove(0);
    assert!(shardmill_base::batch::take(&mut batch).unwrap().1.ends_with(b"record\n"));

    let later = [&stored[..4], &[9], &stored[5..]].concat();
    let error = handshake::read_opening(&mut futures::io::Cursor::new(later)).await.unwrap_err();
    assert!(error.message.contains("protocol 9"), "{error}");
}
